import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot import IncidentError, load_incidents
from surefoot._incidents import IncidentStore, from_json, to_json
from surefoot._records import StepMetrics
from tests.incidents.builders import explained, incident, scene

numbers = st.none() | st.floats()


@given(st.text(st.characters()), st.lists(st.builds(StepMetrics, st.integers(0), numbers, numbers, numbers)))
def test_a_record_comes_back_from_strict_json_unchanged(text, history):
    original = replace(explained(text=text), history=tuple(history), directory=Path("somewhere"))
    back = from_json(json.loads(json.dumps(to_json(original), allow_nan=False)))
    assert replace(back, history=()) == replace(original, history=())
    assert repr(back.history) == repr(original.history)


def test_numpy_numbers_in_a_record_are_stored_as_numbers():
    data = to_json(incident(history=(StepMetrics(0, np.float64(0.5), np.float64(math.nan), None),)))
    assert data["history"] == [[0, 0.5, "NaN", None]]


def test_one_incidents_folder_loads_after_it_was_moved():
    saved = explained()
    IncidentStore("incidents").save(saved)
    moved = saved.directory.rename("for the bug report")
    (loaded,) = load_incidents(moved)
    assert (loaded.diagnosis, loaded.directory) == (saved.diagnosis, moved.absolute())


def test_incidents_load_in_the_order_they_happened_whatever_their_steps():
    for steps in ([999_999, 1_000_000], [5, 5, 2]):
        store = IncidentStore("incidents")
        for step in steps:
            store.save(incident(step))
    assert [i.step for i in load_incidents("incidents")] == [999_999, 1_000_000, 5, 5, 2]


def test_a_missing_folder_has_no_incidents_and_says_so(caplog):
    assert load_incidents("incidnets") == []
    assert "'incidnets' does not exist" in caplog.text


def test_a_file_is_not_a_folder_of_incidents():
    Path("train.log").touch()
    with pytest.raises(IncidentError, match=r"Cannot read the folder train\.log"):
        load_incidents("train.log")


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[1, 2]", "no format version"),
        (lambda text: "[" * 100_000, "recursion"),
        (lambda text: text.replace('"version": 3', '"version": 4'), "version 4, and this surefoot reads"),
        (lambda text: text.replace('"kind": "fault"', '"kind": "flood"'), "kind is not valid"),
        (lambda text: text.replace('"lineno": 31', '"lineno": []'), r"diagnosis\.lineno is not valid"),
    ],
)
def test_a_damaged_record_is_named_with_what_is_wrong(damage, complaint):
    IncidentStore("incidents").save(explained())
    path = Path("incidents/step-000012/incident.json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(IncidentError, match=rf"step-000012.incident\.json: .*{complaint}"):
        load_incidents("incidents")


def test_a_huge_record_is_refused_unread():
    with Path("incident.json").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(IncidentError, match="larger than the limit of 64 MiB"):
        load_incidents(".")


def test_fields_from_a_later_release_are_passed_over():
    data = to_json(explained())
    data["weather"] = data["diagnosis"]["weather"] = "fine"
    assert from_json(data).diagnosis == explained().diagnosis


def test_loading_showing_and_reporting_import_no_torch():
    IncidentStore("incidents").save(explained(), scene())
    code = """
import sys, surefoot
from surefoot._cli import main
assert len(surefoot.load_incidents("incidents")) == 1
assert main(["show", "incidents"]) == main(["report", "incidents"]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
