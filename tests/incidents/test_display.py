from pathlib import Path

from tests.incidents.builders import explained, incident
from tests.report.markup import Page


def test_an_incident_prints_its_headline_diagnosis_and_folder():
    fault = explained()
    fault.directory = Path("incidents/step-000012").absolute()
    assert str(fault).splitlines() == [
        "Step 12 skipped: the loss is NaN.",
        *(f"  {line}" for line in str(fault.diagnosis).splitlines()),
        f"  Saved to {Path('incidents/step-000012')}",
    ]


def test_an_unsaved_incident_without_a_diagnosis_is_its_headline():
    spike = incident(7, "spike")
    assert str(spike) == Page(spike._repr_html_()).text == "Step 7 went wrong."


def test_a_notebook_shows_names_and_source_as_text():
    marked, plain = explained(text="<img src=x>"), explained()
    marked.directory, plain.directory = Path("<b>run"), Path("run")
    page = Page(marked._repr_html_())
    assert page.elements == Page(plain._repr_html_()).elements
    assert "x / x.std()<img src=x>" in page.text
    assert "Saved to <b>run" in page.text
