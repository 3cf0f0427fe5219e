"""Root causes on two ranks. Run as a module under torchrun, this file plays the scenarios."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from surefoot._checks.history import History
from tests.causes import runs
from tests.distributed.launching import assert_passed, launch_scenarios, run_scenarios


def on_ranks(run, wrap):
    class OnRanks(run):
        def build(self):
            self.layers = super().build()
            return wrap(self.layers)

        def batch(self, step):
            torch.manual_seed(1000 * dist.get_rank() + step)
            return super().batch(step)

    return OnRanks()


def sharded(model):
    for layer in (model[0], model):
        fully_shard(layer, mesh=dist.init_device_mesh("cpu", (2,)))
    return model


class OutlierOnOneRank(runs.Regression):
    steps = 75

    def batch(self, step):
        x, y = super().batch(step)
        y[3, 1] = 1e5 if (step, dist.get_rank()) == (70, 1) else y[3, 1]
        return x, y


class RatesDiffer(runs.Run):
    def before(self, step):
        self.set_lr(self.lr * (1 + dist.get_rank() * (step > 10)))


class HugeWeight(runs.Regression):
    def before(self, step):
        if step == 30:
            self.layers[4].weight.data.mul_(1e30)


class Communicates(runs.RateJumps):
    def build(self):
        return runs.around(lambda h: dist.all_reduce(torch.ones(1)) or h.relu())


def finds(argument):
    run, wrap, kind, confirmed = argument
    cause = next(filter(None, (incident.root_cause for incident in on_ranks(run, wrap).train(until_cause=True))))
    assert (cause.kind, cause.confirmed) == (kind, confirmed), cause


def is_silent(wrap):
    assert on_ranks(runs.Run, wrap).train() == []


def survives_an_error_on_one_rank(_):
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(History, "copy_weights", lambda *_: 1 / 0)
            patch.setattr("surefoot._checks.runner.conclude", lambda *_, **__: 1 / 0)
        finds((runs.RateJumps, DistributedDataParallel, "learning_rate", False))


SCENARIOS = {
    "ddp healthy": (is_silent, DistributedDataParallel),
    "ddp outlier on one rank": (finds, (OutlierOnOneRank, DistributedDataParallel, "bad_data", True)),
    "ddp replicas differ": (finds, (RatesDiffer, DistributedDataParallel, "replicas_differ", False)),
    "ddp no gradient": (finds, (runs.Rounded, DistributedDataParallel, "no_gradient", True)),
    "ddp step that communicates": (finds, (Communicates, DistributedDataParallel, "learning_rate", False)),
    "ddp error on one rank": (survives_an_error_on_one_rank, None),
    "fsdp healthy": (is_silent, sharded),
    "fsdp learning rate": (finds, (runs.RateJumps, sharded, "learning_rate", False)),
    "fsdp stale gradients": (finds, (runs.NeverCleared, sharded, "stale_gradients", False)),
    "fsdp weights changed": (finds, (HugeWeight, sharded, "weights_changed", True)),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch_scenarios(2, "tests.causes.test_ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(results, name):
    assert_passed(results, name)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run_scenarios(SCENARIOS)
