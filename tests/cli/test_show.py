import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from surefoot._cli import main
from surefoot._incidents import IncidentStore
from surefoot._records import TensorSummary
from tests.incidents.builders import explained, incident


@pytest.fixture(autouse=True)
def _wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")


def save(*incidents):
    store = IncidentStore("incidents")
    for each in incidents:
        store.save(each)


def test_a_folder_gets_an_overview_and_each_story(capsys):
    incidents = explained(12), incident(40, "spike", "record", onset=38), explained(50)
    save(*incidents)
    assert main(["show", "incidents"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("2 faults, 1 spike.")
    assert "12 fault skipped div at train.py:31 3, 17 40 spike recorded began at step 38" in " ".join(out.split())
    assert all(str(each) in out for each in incidents)


def test_one_incident_gets_its_spread_and_its_bad_tensors_first(capsys):
    fault = explained()
    finite = tuple(TensorSummary(f"layer{n}", (1,), "float32") for n in range(100))
    fault.diagnosis = replace(fault.diagnosis, tensors=finite + fault.diagnosis.tensors)
    save(fault)
    assert main(["show", "incidents/step-000012"]) == 0
    out = capsys.readouterr().out
    assert "64 of 2,048" in out
    assert "20 of 103" in out
    assert out.index("5 NaN, 1 +inf") < out.index("layer0")


@pytest.mark.parametrize("count", [1, 2])
def test_names_and_source_stay_text(count, capsys):
    save(*(explained(text="[bold]:smile:[/red]\x1b[2J\x9b\x08\udc80") for _ in range(count)))
    assert main(["show", "incidents"]) == 0
    out = capsys.readouterr().out
    assert out.replace("\n", "").isprintable()
    assert out.count("[bold]") == out.count(r"[bold]:smile:[/red]\x1b[2J\x9b\x08\udc80") > 0


def test_a_terminal_that_takes_only_ascii_gets_escapes():
    save(explained(text="größe"))
    command = [sys.executable, "-m", "surefoot", "show", "incidents"]
    assert rb"gr\xf6\xdfe" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_damaged_incident_hides_no_other(capsys):
    save(explained(1), explained(2))
    Path("incidents/step-000001/incident.json").write_text("{")
    assert main(["show", "incidents"]) == 2
    out, err = capsys.readouterr()
    assert "Step 2 skipped" in out
    assert "step-000001/incident.json: it is truncated" in err


def test_an_empty_folder_is_fine_and_a_missing_one_is_not(capsys):
    assert main(["show", "."]) == 0
    assert capsys.readouterr().out == "No incidents.\n"
    assert main(["show", "incidnets"]) == 2
    assert "incidnets: No such file" in capsys.readouterr().err
