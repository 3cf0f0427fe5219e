import subprocess
import sys
from pathlib import Path

from surefoot._cli import main
from surefoot._incidents import IncidentStore
from tests.incidents.builders import explained
from tests.report.markup import Page


def test_the_page_is_written_where_asked(capsys):
    IncidentStore("incidents").save(explained(text=" σ²"))
    assert main(["report", "incidents", "-o", "out/run.html"]) == 0
    assert capsys.readouterr().out == "Wrote out/run.html: 1 fault.\n"
    assert "x.std() σ²" in Page(Path("out/run.html").read_text(encoding="utf-8")).text


def test_a_damaged_incident_is_named_on_the_page_beside_the_others(capsys):
    store = IncidentStore("incidents")
    store.save(explained(1))
    store.save(explained(2))
    Path("incidents/step-000001/incident.json").write_text("{")
    assert main(["report", "incidents"]) == 2
    text = Page(Path("report.html").read_text()).text
    assert "Step 2 skipped" in text
    assert "truncated" in text
    assert "truncated" in capsys.readouterr().err


def test_a_missing_folder_leaves_an_earlier_page_alone(capsys):
    Path("report.html").write_text("earlier")
    assert main(["report", "incidnets"]) == 2
    assert "incidnets: No such file" in capsys.readouterr().err
    assert Path("report.html").read_text() == "earlier"


def test_an_output_that_cannot_be_written_is_named(capsys):
    IncidentStore("incidents").save(explained())
    assert main(["report", "incidents", "-o", "incidents"]) == 2
    assert "Cannot write incidents" in capsys.readouterr().err


def test_without_matplotlib_it_says_what_to_install():
    code = """
import sys
sys.modules["matplotlib"] = None
from surefoot._cli import main
sys.exit(main(["report", "."]))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 2
    assert 'pip install ".[report]"' in result.stderr
