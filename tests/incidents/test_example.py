"""Incidents saved by earlier releases must always open, print and replay."""

import json
import math
from pathlib import Path

import pytest
import torch

from surefoot import load_incidents
from surefoot._cli import main
from surefoot._incidents import from_json, to_json
from surefoot._report.contents import read_folder
from tests.incidents.example_2_run import Net
from tests.incidents.example_run import build, loss_fn

EXAMPLE = Path(__file__).with_name("example")
EXAMPLE_2 = Path(__file__).with_name("example_2")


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


def test_version_2_has_rows_causes_and_layers():
    fault, warning = load_incidents(EXAMPLE_2)
    (row,) = fault.diagnosis.rows
    assert (row.index, row.base_index, row.preview) == (41, 45, "title='document 45'")
    assert (warning.kind, warning.root_cause.kind) == ("warning", "not_updated")
    assert warning.layers.layers[-2:] == ("hidden", "head")


@pytest.mark.parametrize("folder", [EXAMPLE, EXAMPLE_2], ids=["version 1", "version 2"])
def test_every_stored_value_is_read(folder):
    for path in folder.glob("*/incident.json"):
        stored = json.loads(path.read_text())
        del stored["saved_at"]
        assert_holds(to_json(from_json(stored)), stored)


def assert_holds(read, stored):
    """Later versions may add keys, and must keep every stored value."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"version"}:
            assert_holds(read[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored


def test_version_2_replays_from_recorded_inputs_without_its_frozen_weights():
    found = load_incidents(EXAMPLE_2)[0].replay(Net(), lambda model, inputs: model(**inputs))
    assert (found.op, found.samples) == ("div", [1])


def test_the_commands_read_version_2(capsys):
    assert main(["show", str(EXAMPLE_2), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bad_samples"] == {"41": 8}
    assert main(["report", str(EXAMPLE_2)]) == 0
    assert "row 41, 8 times" in Path("report.html").read_text()


def test_version_3_opens_with_its_drops_and_rows_and_a_repeat_replays():
    folder = Path(__file__).with_name("example_3")
    first, repeat = load_incidents(folder)
    assert [(each.step, each.action, each.dropped) for each in (first, repeat)] == [(0, "drop", 1), (5, "drop", 1)]
    assert [each.diagnosis.rows[0].id for each in (first, repeat)] == ["doc-5", "doc-18"]
    contents = read_folder(folder)
    assert (contents.bad_rows.counts, contents.errors) == ({5: 2, 18: 2}, [])
    assert not (repeat.directory / "weights.safetensors").exists()
    assert repeat.replay(Net(), lambda model, batch: model(batch["counts"])).samples == [2]
