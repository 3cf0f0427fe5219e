"""Runs on every rank under torchrun, and writes how each scenario went to a file per rank."""

import contextlib
import math
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot import Guard, TrainingDiverged, all_finite, load_incidents
from surefoot._tensors.layouts import local
from tests.distributed.launching import run_scenarios, with_cpu_streams
from tests.guard.rigs import Rig, line_of, loss_fn, make_batch, state_of, without, without_samples

SCENARIOS = {}


def shard(model):
    """With 4 ranks, some shards of `gain` and of the head are empty."""
    fully_shard(model.inp)
    return fully_shard(model)


WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": shard}


def scenario(*wrappers):
    def register(function):
        for name in wrappers or WRAPPERS:
            SCENARIOS[f"{function.__name__}[{name}]"] = (function, WRAPPERS[name])

    return register


class ParallelRig(Rig):
    """Turns the gradient sync off until the last micro-batch."""

    def backward(self, batch):
        syncs, model = batch["index"] % self.accumulate == self.accumulate - 1, self.model
        if not isinstance(model, DistributedDataParallel):
            model.set_requires_gradient_sync(bool(syncs))
        with model.no_sync() if not syncs and hasattr(model, "no_sync") else contextlib.nullcontext():
            super().backward(batch)


def batches_of(count, faults=None, ranks=(1,), last_size=8):
    rank = dist.get_rank()
    return [
        make_batch(100 * rank + index, (faults or {}).get(index) if rank in ranks else None, size)
        | {"index": torch.tensor(index)}
        for index, size in enumerate([8] * (count - 1) + [last_size])
    ]


def head_of(rig):
    return local(getattr(rig.model, "module", rig.model).head.weight).data


def assert_skips_exactly(wrap, faults, ranks=(1,), count=6, last_size=8, guard=None, **settings):
    batches, accumulate = batches_of(count, faults, ranks, last_size), settings.get("accumulate", 1)
    expected = ParallelRig(wrap=wrap, **settings).train(without(batches, faults, accumulate)).state()
    rig = ParallelRig(wrap=wrap, **settings).guarded(**guard or {}).train(batches)
    seen = [(incident.step, incident.action, incident.ranks) for incident in rig.guard.incidents]
    assert seen == [(index // accumulate, "skip", list(ranks)) for index in faults], seen
    assert rig.state() == expected, [key for key, value in rig.state().items() if value != expected[key]]
    return rig.guard.incidents


@scenario()
def a_healthy_run_is_unchanged(wrap):
    assert_skips_exactly(wrap, {}, clip="norm", guard={"on_fault": "rollback", "snapshot_every": 2})


def assert_drops_exactly(wrap, faults, ranks=(1,), count=12, **settings):
    """Under DDP only the first rank's buffers count, since each forward pass begins by sending them to the others."""
    batches, accumulate = batches_of(count, faults, ranks), settings.get("accumulate", 1)
    filtered = without_samples(batches, faults if dist.get_rank() in ranks else {})
    expected = ParallelRig(wrap=wrap, **settings).train(filtered).state()
    rig = ParallelRig(wrap=wrap, **settings).guarded(drop_samples=True).train(batches)
    seen = [(incident.step, incident.action, incident.ranks) for incident in rig.guard.incidents]
    assert seen == [(step, "drop", list(ranks)) for step in sorted({index // accumulate for index in faults})], seen
    assert rig.guard.counts["dropped_samples"] == len(faults) * len(ranks)
    assert rig.state() == expected, [key for key, value in rig.state().items() if value != expected[key]]
    return rig.guard.incidents


@scenario()
def bad_samples_are_dropped(wrap):
    faults = {0: "input", 2: "forward", 3: "buffer", 5: "backward", 7: "backward"}
    found = [incident.diagnosis for incident in assert_drops_exactly(wrap, faults, clip="norm")]
    assert [diagnosis.phase for diagnosis in found] == ["input", "forward", "input", "backward", "backward"], found
    assert_drops_exactly(wrap, {2: "backward", 4: "input"}, ranks=range(dist.get_world_size()))


@scenario()
def bad_samples_are_dropped_from_any_micro_batch(wrap):
    faults = {1: "input", 3: "forward", 8: "input", 10: "backward", 12: "backward"}
    assert_drops_exactly(wrap, faults, ranks=[0], count=18, accumulate=3, clip="norm")


@scenario("ddp")
def bad_samples_are_dropped_under_a_scaler_and_ddp_options(wrap):
    assert_drops_exactly(wrap, {2: "input", 4: "forward", 6: "backward"}, scale=8.0, clip="norm")
    for option in ("find_unused_parameters", "gradient_as_bucket_view"):
        assert_drops_exactly(lambda model, option=option: wrap(model, **{option: True}), {1: "backward", 3: "input"})


@scenario()
def a_micro_batch_of_bad_samples_is_dropped_whole_on_its_rank(wrap):
    batches = batches_of(8)
    for index in (2, 5) if dist.get_rank() == 1 else ():
        batches[index]["x"][:] = math.nan
    rig = ParallelRig(wrap=wrap, accumulate=2).guarded(drop_samples=True).train(batches)
    total = 2 * dist.get_world_size()
    assert [incident.message.split(":")[0] for incident in rig.guard.incidents] == [
        f"Step {step} applied without 1 of its {total} micro-batches" for step in (1, 2)
    ]
    assert all_finite([rig.model, rig.optimizer])


@scenario()
def every_rank_learns_where_a_fault_began(wrap):
    faults = {1: "input", 2: "backward", 3: "buffer", 4: "forward"}
    found = [incident.diagnosis for incident in assert_skips_exactly(wrap, faults, clip="norm")]
    assert [diagnosis.phase for diagnosis in found] == ["input", "backward", "input", "forward"], found
    assert (found[1].lineno, found[3].lineno) == (line_of("backward culprit"), line_of("forward culprit"))


@scenario()
def the_culprit_is_known_without_a_replay(wrap):
    assert_skips_exactly(wrap, {2: "backward"}, guard={"replays": 0})
    assert_skips_exactly(wrap, {2: "infinite_gradient"}, guard={"replays": 0}, accumulate=2)


@scenario()
def a_fault_on_all_ranks(wrap):
    assert_skips_exactly(wrap, {2: "input"}, ranks=range(dist.get_world_size()))


@scenario()
def a_fault_in_the_first_step(wrap):
    assert_skips_exactly(wrap, {0: "input"}, ranks=[0])


@scenario()
def a_fault_in_an_uneven_last_batch(wrap):
    assert_skips_exactly(wrap, {5: "forward"}, last_size=3 + dist.get_rank())


@scenario()
def a_fault_in_a_middle_micro_batch_without_sync(wrap):
    for fault, phase in (("input", "input"), ("backward", "backward")):
        (incident,) = assert_skips_exactly(wrap, {4: fault}, count=9, accumulate=3)
        assert incident.diagnosis.phase == phase, incident


@scenario()
def a_bad_forward_pass_under_a_scaler(wrap):
    assert_skips_exactly(wrap, {2: "input"}, scale=8.0)


@scenario("ddp")
def ddp_options(wrap):
    for option in ("static_graph", "find_unused_parameters", "gradient_as_bucket_view"):
        assert_skips_exactly(lambda model, option=option: wrap(model, **{option: True}), {3: "backward"})


@scenario()
def stop_raises_on_every_rank_and_only_the_culprit_saves(wrap):
    folder = f"incidents-{wrap.__name__}"
    rig = ParallelRig(wrap=wrap).guarded(on_fault="stop", directory=folder)
    with pytest.raises(TrainingDiverged, match="step 2: on rank 1, the loss is -inf"):
        rig.train(batches_of(4, {2: "forward"}))
    dist.barrier()
    assert [incident.ranks for incident in load_incidents(folder)] == [[1]]
    assert all_finite([rig.model, rig.optimizer])


@scenario()
def step_goes_on_when_the_diagnosis_fails_on_one_rank(wrap):
    rig = ParallelRig(wrap=wrap).guarded()

    class Unreadable(dict):
        def items(self):
            raise OSError("gone")

    for batch in batches_of(3, {1: "forward"}):
        rig.guard.step(Unreadable(batch) if dist.get_rank() == 0 else batch, loss_fn)
    assert [(incident.step, incident.ranks) for incident in rig.guard.incidents] == [(1, [1])]


@scenario("ddp")
def step_goes_on_when_the_loss_function_fails_in_one_ranks_replay(wrap):
    rig = ParallelRig(wrap=wrap).guarded()

    def fragile(model, batch):
        assert not (rig.guard.replaying and dist.get_rank() == 1)
        return loss_fn(model, batch)

    for batch in batches_of(4, {2: "forward"}):
        rig.guard.step(batch, fragile)
    assert [(i.ranks, i.diagnosis.harm) for i in rig.guard.incidents] == [([1], "the loss is -inf")]


@scenario()
def damage_on_one_rank_rolls_every_rank_back(wrap):
    expected = ParallelRig(wrap=wrap).train(batches_of(12)).state()
    for folder in (None, f"snapshots-{wrap.__name__}"):
        options = {"on_fault": "rollback", "snapshot_every": 12, "snapshot_directory": folder}
        rig = ParallelRig(wrap=wrap).guarded(**options).train(batches_of(23))
        if dist.get_rank() == 1:
            head_of(rig)[0, 0] = math.nan
        rig.train(batches_of(1))
        assert [(i.action, i.restored_step, i.ranks) for i in rig.guard.incidents] == [("rollback", 12, [1])]
        assert rig.state() == expected
    # A first step makes DDP settle on its buckets, whose order affects rounding.
    resumed = ParallelRig(wrap=wrap).train(batches_of(1)).guarded(**options)
    assert resumed.guard.restore_latest() == 12
    assert resumed.state() == expected
    assert (
        resumed.train(batches_of(2)).state()
        == ParallelRig(wrap=wrap).train(batches_of(12)).train(batches_of(2)).state()
    )


@scenario()
def a_divergence_on_one_rank_rolls_every_rank_back(wrap):
    rig = ParallelRig(wrap=wrap).guarded(on_divergence="rollback", snapshot_every=20).train(batches_of(55))
    if dist.get_rank() == 0:
        head_of(rig)[0] = 200
    rig.train(batches_of(25))
    assert [i.restored_step for i in rig.guard.incidents if i.kind == "divergence"] == [40]


@scenario()
def damage_by_one_ranks_update_stops_every_rank(wrap):
    class Faulty(torch.optim.RMSprop):
        def step(self):
            if dist.get_rank() == 1:
                head_of(rig)[0, 0] = math.inf

    rig = ParallelRig(Faulty, wrap=wrap).guarded()
    with pytest.raises(TrainingDiverged, match=r"step 0: on rank 1, .* The state is damaged"):
        rig.train(batches_of(2))


def train_with_one_line(wrap, batches, criterion, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    model = fully_shard(model) if wrap is shard else wrap(model)
    optimizer = torch.optim.Adam(model.parameters())
    with Guard(model, optimizer, directory=None, **options) if options else contextlib.nullcontext() as guard:
        for x in batches:
            optimizer.zero_grad()
            criterion(model(x)).backward()
            optimizer.step()
    return state_of(model, optimizer)["0.module.1.weight" if wrap is not shard else "0.1.weight"], guard


@scenario()
def one_line_skips_an_error_or_a_spike_of_one_rank(wrap):
    def cross_entropy(logits):
        return nn.functional.binary_cross_entropy(logits.sigmoid(), torch.ones_like(logits))

    for value, criterion, kind in ((math.nan, cross_entropy, "fault"), (1e6, lambda y: y.square().mean(), "spike")):
        batches = torch.randn(6, 8, 4, generator=torch.Generator().manual_seed(dist.get_rank()))
        batches[4, 3] = value if dist.get_rank() == 1 else batches[4, 3]
        weight, guard = train_with_one_line(wrap, batches, criterion, on_fault="skip", on_spike="skip")
        assert weight == train_with_one_line(wrap, batches[[0, 1, 2, 3, 5]], criterion)[0]
        assert [(i.step, i.kind, i.action, i.ranks) for i in guard.incidents] == [(4, kind, "skip", [1])]
        assert guard.incidents[0].diagnosis.samples == [3]


@scenario("ddp")
def join_is_refused_by_name(wrap):
    rig = ParallelRig(wrap=wrap).guarded()
    with pytest.raises(ValueError, match="Join"), rig.model.join():
        rig.train(batches_of(2 + dist.get_rank()))


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation.namespace == "c10d"
        return operation(*args, **kwargs or {})


@scenario("ddp")
def a_healthy_step_adds_one_collective_or_two(wrap):
    def count(rig):
        rig.train(batches_of(4))
        with Collectives() as mode:
            rig.train(batches_of(6))
        return mode.count

    for optimizer, per_step in ((torch.optim.AdamW, 1), (torch.optim.RMSprop, 2)):
        plain = count(ParallelRig(optimizer, wrap=wrap, accumulate=2))
        assert count(ParallelRig(optimizer, wrap=wrap, accumulate=2).guarded()) == plain + 3 * per_step


@scenario("ddp")
def a_rank_that_steps_outside_ddp_waits_for_no_other(wrap):
    for on_fault in ("skip", "rollback"):
        rig = Rig(wrap=wrap, observe=False).guarded(on_fault=on_fault, snapshot_every=3)
        wrapper = rig.model

        def train(batches, rig=rig):
            for batch in batches:
                rig.backward(batch)
                rig.update()

        train(batches_of(3))
        if dist.get_rank() == 0:
            rig.model = wrapper.module
            with Collectives() as mode:
                train(batches_of(4, {2: "input"}, ranks=[0]))
            assert (mode.count, all_finite(rig.model)) == (0, True)
            assert "rank 0 took alone" in rig.guard.incidents[-1].message
        dist.barrier()
        rig.model = wrapper
        train(batches_of(3, {1: "input"}))
        assert (rig.guard.incidents[-1].step, rig.guard.incidents[-1].ranks) == (4, [1])


@scenario("ddp")
def unsupported_set_ups_are_refused_by_name(wrap):
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.pipelining import PipelineStage

    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        Guard(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD))
    stage = PipelineStage(model, dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
    with pytest.raises(ValueError, match="uses pipeline parallelism"):
        Guard(stage.submod, torch.optim.SGD(model.parameters()))
    model = nn.ModuleDict({f"layer{dist.get_rank()}": nn.Linear(2, 2)})
    with pytest.raises(ValueError, match="different models, as pipeline stages do"):
        Guard(model, torch.optim.SGD(model.parameters()))


def main():
    with_cpu_streams()
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    run_scenarios(SCENARIOS)


if __name__ == "__main__":
    main()
