import math
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import matplotlib
import pytest

from surefoot._records import Diagnosis, LayerHistory, RootCause, StepMetrics
from surefoot._report.contents import Contents
from surefoot._report.page import render_page
from surefoot._report.plots import plot_history, plot_layers
from tests.incidents.builders import explained, incident, on_row
from tests.report.markup import Page

MARKUP = "</code></title><script>document.title = 6 * 7</script><b onclick='x'>{{ 6 * 7 }}&amp;"


def page_of(*incidents, title="run", errors=()):
    return Page(render_page(Contents(incidents, errors=errors), title=title))


def layers(*series, names=("embed", "blocks.0", "blocks.1")):
    steps = tuple(range(0, 10 * len(series[0]), 10))
    return LayerHistory(steps=steps, layers=names[: len(series)], grad_norms=series, weight_norms=series)


def everything(text):
    cause = RootCause(kind="growth", names=(f"blocks.1.qkv{text}",), evidence=f"it grew.{text}", fix=f"Clip.{text}")
    history = layers((1.0,) * 5, (1.0, 0.0, None, 1.0, 9.0), (1.0, 1.0, 1.0, 50.0, math.inf))
    divergence = incident(40, "divergence", "stop", onset=30, root_cause=cause, layers=history)
    return on_row(4711, 12, text), on_row(4711, 20, text), divergence


def readings(values):
    return tuple(StepMetrics(step, value, value, value) for step, value in enumerate(values))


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
    page = page_of(explained(3), explained(3, text="2"), incident(9, "spike", "record"))
    assert all(source.startswith("data:image/svg+xml") for source in page.values("src"))
    assert page.values("href") == [f"#{name}" for name in page.values("id")]
    assert len(set(page.values("id"))) == 3
    assert not page.tags & {"script", "link", "iframe"}
    assert "url(" not in page.text


def test_names_and_source_stay_text():
    marked = page_of(*everything(MARKUP), title=f"run{MARKUP}", errors=[ValueError(f"bad{MARKUP}")])
    plain = page_of(*everything(""), errors=[ValueError("bad")])
    assert marked.elements == plain.elements
    assert f"x.std(){MARKUP}" in marked.text


def test_invisible_characters_are_spelled_out():
    html = render_page(Contents([explained(text="\u202e\x1b\udc80")]), title="run")
    assert rb"x.std()\u202e\x1b\udc80" in html.encode()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_runs_nothing_from_the_users_text():
    path = Path("report.html").absolute()
    path.write_text(render_page(Contents([explained(text=MARKUP)]), title="run"), encoding="utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = ["--headless", "--no-sandbox", "--user-data-dir=profile", *offline]
    shown = subprocess.run(["chromium", *options, "--dump-dom", path.as_uri()], capture_output=True, check=True)
    page = Page(shown.stdout.decode())
    assert "surefoot: run" in page.pieces
    assert f"x.std(){MARKUP}" in page.text


def test_the_page_leads_with_the_cause_and_groups_repeats():
    page = page_of(*everything(""))
    assert page.text.index("Cause: growth") < page.text.index("Step 12 skipped")
    assert page.text.count("div computed") == 1
    assert "The same fault at step 20. In all: dataset row 4711, 2 times." in page.text
    assert "Row 4711: file='4711.png'" in page.text
    for label in ("Gradient norm by layer", "blocks.0", "began at step 30", "not finite", "zero, or no gradient"):
        assert f">{label}<" in page.plots[-1]
    assert re.findall(r"font(?:-weight)?: 700[^>]*#c2312b[^>]*>([^<]*)<", page.plots[-1]) == ["blocks.1"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("series", [(None, None), (0.0, math.nan, math.inf), (1e-320, 1e308), (None,) * 4 + (2.0,)])
def test_extreme_layers_and_odd_names_plot_without_complaint(series):
    plot = plot_layers(incident(99, layers=layers(series, series, names=("$\\frac$<b>", "層\x1b"))))
    assert b"$\\frac$&lt;b&gt;" in plot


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
    plot = plot_history(incident(1, history=(StepMetrics(0, None, 1.0, 0.1), StepMetrics(1, None, 2.0, 0.1))))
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
