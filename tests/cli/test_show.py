import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from surefoot._cli import main
from surefoot._incidents import IncidentStore
from surefoot._records import RootCause, TensorSummary
from tests.incidents.builders import explained, incident, on_row, scene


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
    assert "12 and 1 more fault skipped div at train.py:31 40 spike recorded began at step 38" in " ".join(out.split())
    assert f"{incidents[0]}\n  The same fault at step 50.\n\n{incidents[1]}" in out


def test_the_cause_of_the_stop_comes_first(capsys):
    causes = [RootCause(kind=kind, evidence=kind, fix="") for kind in ("bad_data", "learning_rate")]
    save(incident(3, root_cause=causes[0]), incident(9, "divergence", "stop", root_cause=causes[1]))
    assert main(["show", "incidents"]) == 0
    assert capsys.readouterr().out.splitlines()[1:3] == ["Step 9 went wrong.", "  Cause: learning_rate"]


def test_bad_rows_are_counted_also_where_no_incident_was_saved(capsys):
    store = IncidentStore("incidents", max_incidents=2)
    for step, (row, base) in enumerate([(4711, 9)] * 3 + [(5, 70)] + [(4711, 9)] * 4):
        store.save(fault := on_row(row, step, base_index=base))
        store.note_rows(step, fault.diagnosis.rows)
    assert main(["show", "incidents"]) == 0
    assert "row 4711, 7 times 9 file='4711.png' row 5, once 70" in " ".join(capsys.readouterr().out.split())
    assert main(["show", "incidents", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["bad_samples"], shown["base_indices"]) == ({"4711": 7, "5": 1}, {"4711": 9, "5": 70})
    assert [record["step"] for record in shown["incidents"]] == [0, 7]
    assert main(["show", "incidents/step-000007", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bad_samples"] == {"4711": 1}


def test_a_damaged_line_of_bad_rows_hides_no_other_and_an_unfinished_one_is_no_error(capsys):
    line = '{"step": 1, "rows": [[8, null]]}\n'
    Path("bad-rows.jsonl").write_text(line + line[:9])
    assert main(["show", "."]) == 0
    Path("bad-rows-rank1.jsonl").write_text(f"[]\n{line}")
    capsys.readouterr()
    assert main(["show", ".", "--json"]) == 2
    out, err = capsys.readouterr()
    assert json.loads(out)["bad_samples"] == {"8": 2}
    assert "line 1 of bad-rows-rank1.jsonl" in err


@pytest.mark.parametrize("target", ["incidents", "incidents/step-000012"])
@pytest.mark.parametrize("capture", [None, scene()], ids=["record alone", "with tensors"])
def test_a_missing_record_is_an_error(target, capture, capsys):
    IncidentStore("incidents").save(explained(), capture)
    Path("incidents/step-000012/incident.json").unlink()
    assert main(["show", target]) == 2
    assert capsys.readouterr() == ("", "surefoot: Cannot open incidents/step-000012: its incident.json is missing.\n")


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
    assert capsys.readouterr().out == "No incidents.\nNo run is recorded here. Under surefoot run each one is.\n"
    assert main(["show", "incidnets"]) == 2
    assert "incidnets: No such file" in capsys.readouterr().err
