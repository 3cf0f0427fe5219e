"""A guard's state and a snapshot stored by the first release must always open whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.guard.example_run import build, loss_fn


@pytest.fixture
def run():
    shutil.copytree(Path(__file__).with_name("example"), "example")
    return build("example")


def test_the_state_opens_and_the_warm_up_goes_on(run):
    *_, guard = run
    stored = json.loads(Path("example/state.json").read_text())
    guard.load_state_dict(stored)
    assert json.loads(json.dumps(guard.state_dict())) == stored
    assert [(i.step, i.action) for i in guard.incidents] == [(3, "skip"), (25, "rollback"), (28, "rollback")]
    assert guard.lr_scale == pytest.approx(0.5 * 4 / 20)
    guard.step(torch.randn(8, 2), loss_fn)
    assert (guard.counts["steps"], guard.lr_scale) == (33, pytest.approx(0.5 * 5 / 20))


def test_the_snapshot_restores(run):
    model, optimizer, guard = run
    assert guard.restore_latest() == 18
    assert torch.rand(()).item() == 0.31756144762039185
    assert model[2].weight.tolist() == [[0.0038040191866457462, 0.4302799701690674]]
    assert model[1].num_batches_tracked == optimizer.state[model[2].bias]["step"] == 17
    assert (optimizer.param_groups[0]["lr"], guard.counts["skips"]) == (0.005, 1)
