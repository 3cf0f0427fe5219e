"""Running statistics in parameters that are not trained, beside frozen weights that nothing writes to."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot import Guard, TrainingDiverged, all_finite, diagnose

WRITES = {
    "copy": lambda table, key, new: table[key].copy_(0.9 * table[key] + 0.1 * new),
    "in place": lambda table, key, new: table[key].mul_(0.9).add_(new, alpha=0.1),
    "through data": lambda table, key, new: table[key].data.lerp_(new, 0.1),
    "new data": lambda table, key, new: setattr(table[key], "data", 0.9 * table[key] + 0.1 * new),
    "new parameter": lambda table, key, new: table.update({key: nn.Parameter(0.9 * table[key] + 0.1 * new, False)}),
}
LARGE = 20_000  # rows, which are too many to be copied on a guess


class Centred(nn.Module):
    def __init__(self, write="copy", rows=1, key="mean"):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.write, self.key, self.is_on = nn.Linear(4, 1), write, key, True
        self.register_parameter(key, nn.Parameter(torch.zeros(rows, 4), requires_grad=False))

    def forward(self, x):
        if self.is_on:
            with torch.no_grad():
                WRITES[self.write](self._parameters, self.key, x.mean(0))
        return self.head(x - self._parameters[self.key][0])


def batches(bad=None):
    made = torch.randn(8, 6, 4, generator=torch.Generator().manual_seed(1))
    if bad is not None:
        made[bad, 3, 0] = math.nan
    return list(made)


def train(model, data, start=0, **options):
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.1)
    with Guard(model, optimizer, directory=None, **options) if options else nullcontext() as guard:
        for step, x in enumerate(data):
            model.is_on = step >= start
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    return guard


def assert_same(model, twin):
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("write", WRITES)
def test_a_nan_is_traced_through_the_statistics_which_stay_as_they_were(write):
    model = Centred(write)
    assert diagnose(model, batches(0)[0], lambda model, x: model(x).mean()).samples == [3]
    assert_same(model, Centred())


@pytest.mark.parametrize("drops", [False, True], ids=["skip", "drop"])
@pytest.mark.parametrize(
    ("rows", "key", "bad", "start"),
    [(1, "weight", 0, 0), (1, "weight", 5, 0), (LARGE, "weight", 1, 0), (1, "mean", 5, 4)],
    ids=["first step", "later", "large", "after warm-up"],
)
@pytest.mark.parametrize("write", WRITES)
def test_the_run_equals_one_without_the_bad_data(write, rows, key, bad, start, drops):
    model, twin, clean = Centred(write, rows, key), Centred(write, rows, key), batches()
    guard = train(model, batches(bad), start, on_fault="skip", drop_samples=drops)
    clean[bad : bad + 1] = [clean[bad][[0, 1, 2, 4, 5]]] * drops
    train(twin, clean, start)
    assert [(each.action, each.diagnosis.samples) for each in guard.incidents] == [("drop" if drops else "skip", [3])]
    assert_same(model, twin)


@pytest.mark.parametrize("write", WRITES)
def test_a_healthy_run_is_left_alone(write):
    model, twin = Centred(write), Centred(write)
    assert train(model, batches(), on_fault="rollback", drop_samples=True).incidents == []
    train(twin, batches())
    assert_same(model, twin)


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize(("bad", "start"), [(0, 0), (5, 4)])
def test_large_statistics_that_were_not_found_in_time_are_called_damaged(bad, start, drops):
    with pytest.raises(TrainingDiverged, match="The state is damaged"):
        train(Centred("through data", LARGE), batches(bad), start, on_fault="skip", drop_samples=drops)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("rows", [5000, LARGE])
def test_a_rollback_restores_statistics_that_are_larger_than_the_weights(write, rows):
    model, states = Centred(write, rows), []
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.01)
    guard = Guard(model, optimizer, on_fault="rollback", snapshot_every=20, directory=None)
    for step, x in enumerate((batches() * 6)[: 46 if rows == LARGE else 4]):
        states.append(model.mean.clone())
        if step == (45 if rows == LARGE else 3):
            model.mean.data[0, 0] = math.nan
        guard.step(x, lambda model, x: model(x).square().mean())
    (incident,) = guard.incidents
    assert torch.equal(model.mean, states[incident.restored_step])
    assert all_finite(model)


def test_frozen_weights_are_not_touched_after_the_first_steps():
    model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 1))
    frozen = {p.untyped_storage().data_ptr() for p in model[:2].requires_grad_(False).parameters()}
    optimizer, operations = torch.optim.SGD(model[2].parameters(), lr=1e-3), set()

    class Readers(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            flat = [each for arg in args for each in (arg if isinstance(arg, list) else [arg])]
            if any(torch.is_tensor(each) and each.untyped_storage().data_ptr() in frozen for each in flat):
                operations.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with Guard(model, optimizer, on_fault="skip", directory=None):
        for step, x in enumerate(batches() * 2):
            with Readers() if step >= 12 and step != 14 else nullcontext():
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
    assert operations == {"t", "addmm"}
