"""A guard's state and a snapshot stored by any release must always open whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from surefoot import Guard
from tests.guard.example_run import build, loss_fn


@pytest.fixture
def run():
    shutil.copytree(Path(__file__).with_name("example"), "example")
    return build("example")


def holds(new, old):
    """Whether every stored value is still there. A later format may add keys."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items() if key != "version")
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new is old or new == old  # json has one NaN object


def test_the_state_opens_and_the_warm_up_goes_on(run):
    *_, guard = run
    stored = json.loads(Path("example/state.json").read_text())
    guard.load_state_dict(stored)
    again = json.loads(json.dumps(guard.state_dict()))
    assert holds(again, stored)
    assert [(i.step, i.action) for i in guard.incidents] == [(3, "skip"), (25, "rollback"), (28, "rollback")]
    assert guard.lr_scale == pytest.approx(0.5 * 4 / 20)
    guard.step(torch.randn(8, 2), loss_fn)
    assert (guard.counts["steps"], guard.lr_scale) == (33, pytest.approx(0.5 * 5 / 20))


@pytest.mark.parametrize(
    ("folder", "weight"),
    [
        ("example", [0.0038040191866457462, 0.4302799701690674]),
        ("example_2", [0.0038040177896618843, 0.430279940366745]),
    ],
)
def test_the_snapshot_restores(folder, weight):
    shutil.copytree(Path(__file__).with_name(folder), folder)
    model, optimizer, guard = build(folder)
    assert guard.restore_latest() == 18
    assert torch.rand(()).item() == 0.31756144762039185
    assert model[2].weight.tolist() == [weight]
    assert model[1].num_batches_tracked == optimizer.state[model[2].bias]["step"] == 17
    assert (optimizer.param_groups[0]["lr"], guard.counts["skips"]) == (0.005, 1)


def test_a_state_of_version_2_opens_with_its_bad_rows():
    stored = json.loads((Path(__file__).with_name("example_2") / "state.json").read_text())
    model = torch.nn.Linear(2, 1)
    with Guard(model, torch.optim.SGD(model.parameters()), directory=None) as guard:
        guard.load_state_dict(stored)
    assert holds(json.loads(json.dumps(guard.state_dict())), stored)
    assert (guard.bad_samples, [i.root_cause.kind for i in guard.incidents]) == ({6: 2}, ["bad_data"] * 2)


def test_a_state_of_version_3_opens_with_its_drops():
    stored = json.loads((Path(__file__).with_name("example_3") / "state.json").read_text())
    model = torch.nn.Linear(2, 1)
    with Guard(model, torch.optim.SGD(model.parameters()), directory=None) as guard:
        guard.load_state_dict(stored)
    assert holds(json.loads(json.dumps(guard.state_dict())), stored)
    assert (guard.bad_samples, guard.counts["dropped_samples"]) == ({5: 2, 18: 2}, 4)
