"""Models whose forward pass has collectives. Runs on every rank under torchrun."""

import contextlib
import gc
import math
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.nn.functional import all_gather, all_reduce
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import surefoot
from surefoot._tensors.layouts import local
from tests.distributed.launching import run_scenarios, with_cpu_streams

SIZE, STEPS, BAD_STEP, BAD_SAMPLE = 16, 14, 11, 3


class SharedNorm(nn.Module):
    """Averages a statistic over the ranks, as SyncBatchNorm does on GPUs."""

    def forward(self, x):
        return x - all_reduce(x.mean(0)) / dist.get_world_size()


class Run:
    """`replica` tells apart the ranks that get different data."""

    middle = nn.Tanh

    def __init__(self):
        torch.manual_seed(0)
        self.replica = dist.get_rank()
        self.layers = nn.Sequential(nn.Linear(8, 16), self.middle(), nn.Linear(16, 4))
        self.model = self.wrap(self.layers)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02, momentum=0.9, foreach=False)

    def wrap(self, model):
        return DistributedDataParallel(model)

    def loss(self, x, y):
        return F.mse_loss(self.model(x), y)

    def data(self, steps):
        x = torch.randn(steps * SIZE, 8, generator=torch.Generator().manual_seed(self.replica))
        return x, x[:, :4].clone()

    def train(self, x=None, y=None, *, steps=STEPS, without=None, filters=False, before=lambda step: None):
        """`x` and `y` are values for the bad row, which only the first replica has."""
        data = self.data(steps)
        for tensor, value in zip(data, (x, y), strict=True):
            if value is not None and self.replica == 0:
                tensor[BAD_STEP * SIZE + BAD_SAMPLE, 0] = value
        for step, batch in enumerate(DataLoader(TensorDataset(*data), SIZE)):
            before(step)
            if filters:
                batch = [tensor[(batch[0] + batch[1][:, :1]).abs().lt(1e3).all(1)] for tensor in batch]
            if step != without:
                self.optimizer.zero_grad()
                self.loss(*batch).backward()
                self.optimizer.step()
        return [local(parameter).tolist() for parameter in self.model.parameters()]


class SyncNorm(Run):
    middle = SharedNorm


class RaisesOnNaN(SyncNorm):
    def loss(self, x, y):
        return F.binary_cross_entropy(self.model(x).sigmoid(), y.sigmoid().detach())


class GathersFeatures(Run):
    def loss(self, x, y):
        features = self.model(x)
        logits = features @ torch.cat(all_gather(features)).T
        return F.cross_entropy(logits, torch.arange(len(x)) + len(x) * dist.get_rank()) + F.mse_loss(features, y)


class GathersInForward(Run):
    class middle(nn.Module):
        def forward(self, x):
            return x.tanh() + 0.01 * torch.cat(all_gather(x)).mean(0)


class Sharded(Run):
    def wrap(self, model, mesh=None):
        mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (model[0], model[2], model):
            # On the CPU, torch 2.6 cannot gather a weight again that the backward pass needs.
            fully_shard(module, mesh=mesh, **({} if torch.__version__ >= "2.7" else {"reshard_after_forward": False}))
        return model


class FlatSharded(Run):
    def wrap(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


class TensorParallel(Run):
    def wrap(self, model):
        self.replica = 0
        return split(model, init_device_mesh("cpu", (dist.get_world_size(),)))


class TensorParallelAndSharded(Sharded):
    def wrap(self, model):
        mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
        self.replica = mesh["data"].get_local_rank()
        return super().wrap(split(model, mesh["tensor"]), mesh["data"])


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


RUNS = SyncNorm, GathersFeatures, GathersInForward, Sharded, TensorParallel, TensorParallelAndSharded
SCENARIOS = {}


def scenario(*runs):
    def register(function):
        SCENARIOS.update({f"{function.__name__}[{run.__name__}]": (function, run) for run in runs or RUNS})

    return register


@contextlib.contextmanager
def guarded(**options):
    """As `surefoot run` does it. Yields a list that holds the incidents afterwards."""
    gc.collect()  # or it would find the optimizers of earlier scenarios
    with surefoot.auto(directory=None, **options) as session:
        yield (incidents := []), session
        (guard,) = session.guards
        incidents += [incident for incident in guard.incidents if incident.action != "record"]


@scenario()
def a_healthy_run_is_unchanged(kind):
    with guarded(on_fault="rollback", snapshot_every=5) as (incidents, _):
        weights = (_run := kind()).train()
    assert (weights, incidents) == (kind().train(), [])


@scenario()
def a_bad_row_is_skipped_and_named(kind):
    for bad in ({"x": math.nan}, {"y": math.inf}):
        with guarded(drop_samples=False) as (incidents, _):
            weights = (_run := kind()).train(**bad)
        assert weights == kind().train(without=BAD_STEP)
        ((step, action, found),) = [(i.step, i.action, i.diagnosis) for i in incidents]
        assert (step, action, found.phase) == (BAD_STEP, "skip", "input"), found
        assert found.dataset_indices == [BAD_STEP * SIZE + BAD_SAMPLE], found
        assert 0 in incidents[0].ranks


@scenario(SyncNorm, Sharded, TensorParallel, TensorParallelAndSharded)
def a_bad_row_is_dropped_and_named(kind):
    for bad in [{"x": math.nan}, {"y": math.inf}] + [{"y": 1e6}] * (kind is Sharded):
        with guarded(on_spike="skip") as (incidents, _):
            weights = (_run := kind()).train(**bad)
        assert [(i.action, i.diagnosis.dataset_indices) for i in incidents] == [
            ("drop", [BAD_STEP * SIZE + BAD_SAMPLE])
        ]
        assert weights == kind().train(**bad, filters=True)


@scenario(GathersFeatures, GathersInForward)
def no_row_is_dropped_where_the_ranks_need_batches_of_one_size(kind):
    with guarded() as (incidents, _):
        weights = (_run := kind()).train(x=math.nan)
    assert [incident.action for incident in incidents] == ["skip"]
    assert weights == kind().train(without=BAD_STEP)


@scenario(RaisesOnNaN)
def an_error_on_every_rank_is_traced_to_the_one_bad_row(kind):
    with guarded() as (incidents, _):
        run = kind()
        run.replica = dist.get_world_size() - 1 - run.replica
        run.train(x=math.nan)
    ((ranks, found),) = [(incident.ranks, incident.diagnosis) for incident in incidents]
    assert (ranks, found.samples) == ([dist.get_world_size() - 1], [BAD_SAMPLE]), incidents


@scenario()
def the_row_behind_a_spike_is_named(kind):
    for on_spike, without in (("warn", None), ("skip", BAD_STEP)):
        with guarded(on_spike=on_spike, drop_samples=False) as (incidents, _):
            weights = (_run := kind()).train(y=1e6, steps=BAD_STEP + 1)
        assert weights == kind().train(y=1e6, steps=BAD_STEP + 1, without=without)
        (incident,) = incidents
        assert (incident.kind, incident.action) == ("spike", on_spike)
        assert incident.diagnosis.dataset_indices == [BAD_STEP * SIZE + BAD_SAMPLE], incident
        assert (incident.root_cause.kind, incident.root_cause.confirmed) == ("bad_data", True), incident


@scenario(SyncNorm, Sharded, TensorParallel, TensorParallelAndSharded)
def an_experiment_on_other_weights_confirms_a_cause(kind):
    def train():
        def overwrite(step):
            if step == 30:
                local(run.layers[2].weight).data.mul_(1e30)

        run = kind()
        return run, run.train(steps=31, before=overwrite)

    with guarded() as (incidents, _):
        _run, weights = train()
    cause = incidents[0].root_cause
    assert (cause.kind, cause.confirmed, cause.names) == ("weights_changed", True, ("2.weight",)), incidents[0]
    assert math.isfinite(torch.tensor(weights[0]).sum())


@scenario(SyncNorm, Sharded, FlatSharded, TensorParallelAndSharded)
def a_replay_that_runs_out_of_memory_loses_only_the_diagnosis(kind):
    expected = kind().train(without=BAD_STEP)
    for ranks in ([0], [1], range(dist.get_world_size())):
        for in_backward in (False, True):

            def allocate(*_, ranks=ranks):
                if session.guards[0].replaying and dist.get_rank() in ranks:
                    raise torch.OutOfMemoryError("CUDA out of memory.")

            def hook(module, args, output, in_backward=in_backward, allocate=allocate):
                output.register_hook(allocate) if in_backward else allocate()

            with guarded() as (incidents, session):
                (run := kind()).layers[1].register_forward_hook(hook)
                assert run.train(y=math.nan) == expected, (ranks, in_backward)
            assert [(i.step, i.action) for i in incidents] == [(BAD_STEP, "skip")]


@scenario(Run, SyncNorm)
def a_slow_replay_ends_before_the_other_ranks_time_out(kind):
    class Slow(nn.Module):
        def forward(self, x):
            while session.guards[0].replaying and dist.get_rank() == 0 and time.monotonic() < give_up:
                x = x + 0
            return x

    class SlowRun(kind):
        def wrap(self, model):
            self.group = dist.new_group(timeout=timedelta(seconds=8))
            return DistributedDataParallel(model.append(Slow()), process_group=self.group)

    give_up = time.monotonic() + 40
    with guarded() as (incidents, session):
        (_run := SlowRun()).train(x=math.nan)
    assert [(i.step, i.action) for i in incidents] == [(BAD_STEP, "skip")]


if __name__ == "__main__":
    with_cpu_streams()
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    gc.freeze()
    run_scenarios(SCENARIOS)
