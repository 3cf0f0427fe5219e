"""The guard's counts in a log. tests/integrations/test_logs.py has the logs that the trainers really write."""

import json
from itertools import accumulate
from pathlib import Path

import pytest
import torch

import surefoot
from surefoot._cli import main
from surefoot._errors import UsageError
from tests.logs.reading import verdicts

pytestmark = pytest.mark.usefixtures("auto")

HEADER = "step,loss,surefoot/skips"


def rows(pattern, *, first=1, earlier_skips=0):
    """Return a row for each step: "." is applied, and "x" is skipped and has no loss."""
    skips = accumulate(kind == "x" for kind in pattern)
    return [
        f"{step},{'' if kind == 'x' else 2.5},{earlier_skips + count}"
        for step, (kind, count) in enumerate(zip(pattern, skips, strict=True), first)
    ]


def outcomes(lines, **options):
    """Return what is said of each run's skips, and whether it has failed."""
    found = verdicts(lines, **options)
    said = [next((text for text in [v.failure or "", *v.notes] if "skipped" in text), "") for v in found]
    return [
        (text.partition("skipped ")[2].partition(" steps")[0], bool(v.failure))
        for text, v in zip(said, found, strict=True)
    ]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        pytest.param(rows("." * 40), [("", False)], id="none"),
        pytest.param(rows(".x" * 20), [("20 of 40", False)], id="half"),
        pytest.param(rows(".xxxx" * 8), [("32 of 40", True)], id="most"),
        pytest.param(rows("x" * 40), [("40 of 40", True)], id="all"),
        pytest.param(rows("x" * 60 + "." * 200), [("60 of 260", False)], id="at the start"),
        pytest.param(rows("." * 200 + "x" * 60 + "." * 20), [("60 of 280", False)], id="waited out"),
        pytest.param(rows("." * 200 + "x" * 30), [("30 of 230", False)], id="a few at the end"),
        pytest.param(rows("." * 200 + "x" * 60), [("60 of the last 60", True)], id="up to the end"),
        pytest.param(
            rows("." * 10 + "x" * 50) + rows("." * 20, first=6), [("", False)], id="resumed from before the skips"
        ),
        pytest.param(
            rows(".xx" * 9) + rows("." * 10, first=25, earlier_skips=16), [("16 of 34", False)], id="resumed with state"
        ),
        pytest.param(rows(".xx" * 5) + rows(".xx" * 5, first=16), [("20 of 30", True)], id="resumed without state"),
        pytest.param(rows("xxxx." * 8, first=901), [("31 of the last 39", True)], id="a resumed run's own log"),
        pytest.param(rows("." * 9, first=901, earlier_skips=30), [("30 of 909", False)], id="its healthy twin"),
        pytest.param(rows("." * 20) + rows("xx." * 5), [("", False), ("10 of 15", True)], id="two runs"),
        pytest.param(rows("." * 20) + rows("x" * 15), [("", False), ("15 of 15", True)], id="one without a loss"),
        pytest.param([*rows("x" * 5), "49,2.5,"], [("5 of 49", False)], id="a later loss"),
    ],
)
def test_a_run_fails_if_most_of_its_steps_were_skipped(lines, expected):
    assert outcomes([HEADER, *lines]) == expected


def test_runs_that_take_turns_keep_their_own_counts():
    pairs = zip(rows("." * 12), rows("xx." * 4), strict=True)
    lines = [f"{seed},{row}" for pair in pairs for seed, row in enumerate(pair)]
    assert outcomes([f"seed,{HEADER}", *lines]) == [("", False), ("8 of 12", True)]


@pytest.mark.parametrize("name", ["train/surefoot/skips", "Surefoot Skips", "surefoot_skips"])
def test_a_logger_may_rename_the_count(name):
    assert outcomes([f"step,loss,{name}", *rows(".xx" * 4)]) == [("8 of 12", True)]


def test_a_log_without_a_loss_is_refused_unless_its_skips_settle_it():
    with pytest.raises(UsageError, match="no column is named like a loss"):
        verdicts(["step,surefoot/skips", "10,0", "20,1"])


def test_the_text_that_earlier_versions_printed_is_no_row():
    text = "    Step 3 skipped: the loss is NaN. It's row 2."
    lines = [str({"loss": 2.5, "surefoot/skips": 1, "surefoot/incidents": text, "epoch": e}) for e in (1.0, 2.0, 3.0)]
    [verdict] = verdicts(lines)
    assert (verdict.curve.steps, verdict.failure) == ([1, 2, 3], None)


@pytest.mark.parametrize("pattern", [".xxx", "xxxx"])
def test_json_has_the_counts(pattern, capsys):
    Path("log.csv").write_text("\n".join([HEADER, *rows(pattern)]))
    assert main(["check", "log.csv", "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == {"events": [], "skips": [{"skips": pattern.count("x"), "steps": 4}]}


@pytest.mark.parametrize(("pattern", "expected"), [("..x." * 2, ("2 of 8", False)), (".xxx" * 2, ("6 of 8", True))])
def test_the_summary_of_auto_is_read_with_its_messages(pattern, expected, caplog):
    with surefoot.auto(directory=None, drop_samples=False) as session:
        model = torch.nn.Linear(2, 1)
        optimizer, lines = torch.optim.SGD(model.parameters(), lr=0.01), []
        for step, kind in enumerate(pattern):
            loss = model(torch.full((3, 2), torch.nan if kind == "x" else 1.0)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            lines += [*caplog.messages, *[f"step {step}: loss {loss.item()}"] * (kind == ".")]
            caplog.clear()
        for guard in session.guards:
            guard.close()
        assert outcomes([*lines, repr(session)]) == [expected]
