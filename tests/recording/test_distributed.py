"""A replay on one rank goes around DDP's wrapper and the loop's own collectives."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from tests.recording.loops import record, replay


@pytest.fixture(autouse=True)
def _one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Alone(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert "c10d" not in op.namespace
        return op(*args, **(kwargs or {}))


def test_a_replay_waits_for_no_other_rank():
    model, x = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), torch.randn(8, 4)

    def step():
        count = (x > 0).sum().float()
        dist.all_reduce(count, dist.ReduceOp.MAX)
        return model(x).square().sum() / count

    loss, recording = record(step)
    loss.backward()
    with Alone():
        again = replay(recording, model)
        again.backward()
    assert (again, recording.gap) == (loss, None)


def test_a_dtensor_is_not_copied_since_that_may_wait_for_other_ranks():
    partial = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (1,)), [Partial("max")])
    recording = record(partial.sum)[1]
    assert list(map(id, recording.inputs.values())) == [id(partial)]


def test_dtensors_are_replayed():
    mesh = init_device_mesh("cpu", (1,))
    weight, x = (distribute_tensor(torch.randn(4, 4), mesh, [Shard(0)]) for _ in range(2))
    weight = nn.Parameter(weight)
    loss, recording = record(lambda: (weight * x).t().square().sum())
    assert replay(recording).to_local() == loss.to_local()
