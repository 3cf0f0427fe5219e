"""Incidents saved by the first release must always open, print and replay."""

import math
from pathlib import Path

import pytest
import torch

from surefoot import load_incidents
from surefoot._cli import main
from tests.incidents.example_run import build, loss_fn

EXAMPLE = Path(__file__).with_name("example")


def test_the_records_open():
    division, update = load_incidents(EXAMPLE)
    assert (division.step, division.kind, division.action, division.ranks) == (3, "fault", "skip", [0])
    assert division.diagnosis.source == "shares = counts / counts.sum(dim=1, keepdim=True)"
    assert division.diagnosis.spread[0].location.function == "loss_fn"
    assert [math.isnan(reading.loss) for reading in division.history] == [False, False, False, True]
    assert (update.step, update.diagnosis.phase) == (0, "optimizer")


def test_the_forward_fault_replays():
    found = load_incidents(EXAMPLE)[0].replay(build()[0], loss_fn)
    assert (found.phase, found.op, found.samples) == ("forward", "div", [2])


def test_the_fault_in_the_update_replays():
    model, optimizer = build(torch.float16)
    found = load_incidents(EXAMPLE)[1].replay(model, loss_fn, optimizer=optimizer)
    assert found.phase == "optimizer"
    assert "eps" in found.hint


@pytest.mark.parametrize("command", ["show", "report"])
def test_the_commands_read_them(command, capsys):
    assert main([command, str(EXAMPLE)]) == 0
    assert "2 faults" in capsys.readouterr().out
