import math
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import matplotlib
import pytest

from surefoot._records import Diagnosis, Reading
from surefoot._report.page import render_page
from surefoot._report.plots import plot_history
from tests.incidents.builders import explained, incident
from tests.report.markup import Page

MARKUP = "</code></title><script>document.title = 6 * 7</script><b onclick='x'>{{ 6 * 7 }}&amp;"


def page_of(*incidents, **options):
    return Page(render_page(incidents, **{"title": "run", **options}))


def readings(values):
    return tuple(Reading(step, value, value, value) for step, value in enumerate(values))


def test_the_page_holds_the_source_samples_spread_tensors_and_curves():
    page = page_of(explained())
    for expected in [
        "Step 12 skipped: the loss is NaN.",
        "train.py:31, in Encoder.forward",
        "30def forward(self, x):",
        "31    scaled = x / x.std()",
        "Inside the library: norms.py:7",
        "div computed 0 / 0.",
        "Samples3, 17",
        "64 of 2,048",
        "5 NaN, 1 +inf",
        "unreadable: no storage",
        "-0.25",
    ]:
        assert expected in page.text
    assert page.values("class").count("blamed") == 2
    (plot,) = page.plots
    for label in ("Loss", "Gradient norm", "Learning rate", "not finite", "fault at step 12"):
        assert f">{label}<" in plot


def test_the_page_fetches_nothing_and_its_links_lead_within_it():
    page = page_of(explained(3), explained(3), incident(9, "spike", "record"))
    assert all(source.startswith("data:image/svg+xml") for source in page.values("src"))
    assert page.values("href") == [f"#{name}" for name in page.values("id")]
    assert len(set(page.values("id"))) == 3
    assert not page.tags & {"script", "link", "iframe"}
    assert "url(" not in page.text


def test_names_and_source_stay_text():
    marked = page_of(*[explained(text=MARKUP)] * 2, title=f"run{MARKUP}", errors=[ValueError(f"bad{MARKUP}")])
    plain = page_of(*[explained()] * 2, errors=[ValueError("bad")])
    assert marked.elements == plain.elements
    assert f"x.std(){MARKUP}" in marked.text


def test_invisible_characters_are_spelled_out():
    html = render_page([explained(text="\u202e\x1b\udc80")], title="run")
    assert rb"x.std()\u202e\x1b\udc80" in html.encode()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_runs_nothing_from_the_users_text():
    path = Path("report.html").absolute()
    path.write_text(render_page([explained(text=MARKUP)], title="run"), encoding="utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = ["--headless", "--no-sandbox", "--user-data-dir=profile", *offline]
    shown = subprocess.run(["chromium", *options, "--dump-dom", path.as_uri()], capture_output=True, check=True)
    page = Page(shown.stdout.decode())
    assert "surefoot: run" in page.pieces
    assert f"x.std(){MARKUP}" in page.text


def test_an_incident_with_little_known_leaves_the_rest_out():
    page = page_of(incident(diagnosis=Diagnosis(reproduced=False)), incident(1, "spike", "record", onset=0))
    assert "Reproducedno" in page.text
    assert "Began at step0" in page.text
    assert "None" not in page.text
    assert not page.tags & {"img", "figure", "h3"}


def test_a_plot_shows_its_rollback_and_the_earlier_ones_of_the_same_run():
    history = readings([1.0, 0.9, 0.8, 5.0, math.nan, 0.8, 0.7, 6.0, 7.0])
    first = incident(4, "divergence", "rollback", onset=3, restored_step=0, history=history[:5])
    second = incident(8, "divergence", "rollback", onset=7, restored_step=6, history=history)
    one, two = page_of(first, second).plots
    assert "began at step 3" in one
    assert "rolled back to step 0" in one
    assert "earlier rollback" not in one
    assert "earlier rollback" in two
    other_run = replace(first, history=readings([2.0] * 5))
    assert b"earlier rollback" not in plot_history(second, [other_run])


def test_a_curve_that_was_not_measured_has_no_panel():
    plot = plot_history(incident(1, history=(Reading(0, None, 1.0, 0.1), Reading(1, None, 2.0, 0.1))))
    assert b"Gradient norm" in plot
    assert b"Loss" not in plot
    assert b"not finite" not in plot


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values", [[math.nan], [0.0, 0.0], [-3.0, 1e38], [1e-320, 1.0, 1e99], [1.7e308, -1.7e308, -math.inf]]
)
def test_extreme_curves_plot_without_complaint(values):
    assert b">Loss<" in plot_history(incident(len(values) - 1, history=readings(values)))


def test_plots_neither_read_nor_change_the_users_matplotlib_settings():
    expected = plot_history(explained())
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert plot_history(explained()) == expected
        assert matplotlib.rcParams["font.size"] == 30
