"""Each layout of a log holds a healthy run and a failed twin."""

import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot._errors import UsageError
from tests.detect.curves import scaled
from tests.logs.reading import verdicts

HEALTHY = [round(1 + 3 * math.exp(-i / 40) + 0.02 * math.sin(i * i), 4) for i in range(300)]
RUNS = {"healthy": HEALTHY, "divergence": scaled(HEALTHY, 8, 220), "non_finite": scaled(HEALTHY, math.nan, 220, 221)}


def table(header, rows):
    return [header, *(",".join(map(str, row)) for row in rows)]


def by_step(losses):
    return table("step,loss", enumerate(losses))


def mmcv(run):
    for i, loss in enumerate(run):
        yield json.dumps({"mode": "train", "epoch": i // 50 + 1, "iter": i % 50 + 1, "loss": loss})
        if i % 50 == 49:
            yield json.dumps({"mode": "val", "epoch": i // 50 + 1, "iter": 21, "loss": 9.0})


def folds(run):
    return [(fold, i, loss) for fold, losses in enumerate([HEALTHY, run, HEALTHY]) for i, loss in enumerate(losses)]


def splits(run):
    return [row for i, loss in enumerate(run) for row in ((i, "train", loss), (i, "val", 1 + i))]


LAYOUTS = {
    "mmcv": lambda run: list(mmcv(run)),
    "splits": lambda run: table("step,split,loss", splits(run)),
    "splits by epoch under any name": lambda run: table("epoch,kind,loss", splits(run)),
    "splits one after the other": lambda run: table("step,phase,loss", sorted(splits(run), key=lambda row: row[1])),
    "folds": lambda run: table("fold,epoch,loss", folds(run)),
    "folds sorted by step": lambda run: table("seed,step,loss", sorted(folds(run), key=lambda row: row[1])),
    "folds with one step counter": lambda run: table("fold,step,loss", [(f, 300 * f + i, x) for f, i, x in folds(run)]),
    "folds without steps": lambda run: table("fold,loss", [(fold, loss) for fold, _, loss in folds(run)]),
    "unnamed folds": lambda run: table("step,loss", [row[1:] for row in folds(run)]),
    "unnamed folds by epoch": lambda run: table("epoch,loss", [(i / 100, loss) for _, i, loss in folds(run)]),
    "unnamed epochs": lambda run: table("step,loss", [(i % 50, loss) for i, loss in enumerate(run)]),
    "phases of one run": lambda run: table("phase,step,loss", [(i // 220, i, x) for i, x in enumerate(run)]),
    "a seed for each step": lambda run: table("seed,step,loss", [(i, i, x) for i, x in enumerate(run)]),
    "unnamed ranks": lambda run: table("step,loss", [(i, x + rank / 99) for i, x in enumerate(run) for rank in (0, 1)]),
    "every line twice": lambda run: table("step,loss", [row for row in enumerate(run) for _ in range(2)]),
    "newest first": lambda run: table("epoch,batch,loss", [(i // 50, i % 50, x) for i, x in enumerate(run)][::-1]),
    "a resume": lambda run: table("step,loss", [*enumerate(HEALTHY[:150]), *list(enumerate(run))[100:]]),
    "a resume within epochs": lambda run: table(
        "epoch,batch,loss", [(i // 50, i % 50, run[i]) for i in [*range(170), *range(100, 300)]]
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", RUNS)
def test_the_verdict_does_not_depend_on_the_layout(layout, kind):
    found = verdicts(LAYOUTS[layout](RUNS[kind]))
    assert all(len(verdict.curve.steps) == 300 for verdict in found)
    kinds = {event.kind for verdict in found for event in verdict.events} - {"spike"}
    assert kinds == {kind} - {"healthy"}
    assert any(verdict.failure for verdict in found) == (kind != "healthy")


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3, st.floats(0, 9)), min_size=1), st.data())
def test_a_nan_is_reported_whatever_rows_surround_it(rows, data):
    row = data.draw(st.integers(0, len(rows) - 1))
    rows[row] = (*rows[row][:3], math.nan)
    header = data.draw(
        st.sampled_from(["fold,epoch,step,loss", "a,epoch,step,loss", "a,b,step,loss", "a,epoch,b,loss"])
    )
    repeats = data.draw(st.sampled_from(["run", "epoch", "resume"]))
    found = verdicts(table(header, rows), repeats=repeats)
    assert "non_finite" in [event.kind for verdict in found for event in verdict.events]


def test_a_nan_that_a_resume_replaced_is_reported_as_such():
    [verdict] = verdicts(table("step,loss", [*enumerate(RUNS["non_finite"][:222]), *list(enumerate(HEALTHY))[200:]]))
    assert verdict.failure == "The loss was not finite at step 220. A later row replaces that step."


def test_a_nan_counts_under_a_second_name_of_the_training_loss_and_is_noted_under_any_other():
    rows = [(i, loss, "", "") for i, loss in enumerate(HEALTHY)]
    header = "step,train_loss_step,train_loss_epoch,val_loss"
    assert verdicts(table(header, [*rows, (299, "", "nan", "")]))[0].failure
    [verdict] = verdicts(table(header, [*rows, (299, "", "", "nan")]))
    assert (verdict.failure, verdict.curve.notes) == (None, ["'val_loss' is not finite in line 302."])


def test_steps_that_start_again_at_another_loss_need_an_option():
    lines = table("step,loss", [*enumerate(HEALTHY), *enumerate(scaled(HEALTHY, 10, 0))])
    with pytest.raises(UsageError, match=r"start again at line 302.*--repeats"):
        verdicts(lines)
    failed = {how: [bool(v.failure) for v in verdicts(lines, repeats=how)] for how in ("run", "epoch", "resume")}
    assert failed == {"run": [False, False], "epoch": [True], "resume": [False]}


def test_series_that_share_their_steps_and_disagree_need_an_option():
    lines = table(
        "step,net,loss", [(i, n, run[i]) for i in range(300) for n, run in enumerate([RUNS["divergence"], HEALTHY])]
    )
    with pytest.raises(UsageError, match=r"several losses for each step.*--by"):
        verdicts(lines)
    assert [(v.curve.name, bool(v.failure)) for v in verdicts(lines, by="net")] == [("net 0", True), ("net 1", False)]


def test_a_loss_that_goes_missing_needs_an_option():
    lines = by_step([*HEALTHY[:200], *[""] * 100])
    with pytest.raises(UsageError, match=r"without a loss from line 202.*--blank"):
        verdicts(lines)
    assert verdicts(lines, blank="nan")[0].failure == "The loss was not finite at step 200."
    assert verdicts(lines, blank="skip")[0].failure is None
    assert verdicts(by_step([loss if i % 50 == 0 else "" for i, loss in enumerate(HEALTHY)]))[0].failure is None


FALL = [2.3, 1.5, 1, 0.8, 0.6, 0.5, 0.45, 0.4]


@pytest.mark.parametrize(
    ("losses", "events"),
    [
        (FALL, []),
        ([*FALL, 0.7, 0.6, 0.5], []),
        ([0.1, 0.9, 0.2, 0.8, 0.1, 0.7, 0.9, 0.8], []),
        ([-loss for loss in reversed(FALL)], []),
        ([*FALL, 22.3, 4.5, 0.4, 0.35], [("spike", 8)]),
        ([*FALL, 5, 60, 900, 1e4, 1e6, 1e9, 1e12], [("spike", 8), ("divergence", 7)]),
        ([*FALL, 2.3, 2.3, 2.3], [("divergence", 7)]),
        ([2.3, 1e9], [("divergence", 0)]),
    ],
)
def test_a_short_log_is_judged_as_far_as_it_allows(losses, events):
    [verdict] = verdicts(by_step(losses))
    assert [(event.kind, event.onset) for event in verdict.events] == events
    assert verdict.notes[0].startswith(f"The log is short ({len(losses)} logged)")


@pytest.mark.parametrize("seed", range(20))
def test_a_short_noisy_log_is_healthy(seed):
    noise = random.Random(seed)
    losses = [(0.3 + 2 * 0.8**i) * noise.lognormvariate(0, 0.3) for i in range(noise.randint(2, 40))]
    assert verdicts(by_step(losses))[0].failure is None


@pytest.mark.parametrize(("tail", "failed"), [([4], False), ([4] * 4, True), ([1e6], True)])
def test_a_long_log_that_ends_high_is_not_called_healthy_unless_for_one_hard_batch(tail, failed):
    assert bool(verdicts(by_step(HEALTHY + tail))[0].failure) == failed


@pytest.mark.parametrize(
    ("losses", "rate", "failure"),
    [
        (HEALTHY[:50] + [0.0] * 5, 1e-3, "The loss was not finite at step 50. The learning rate was 0.001."),
        ([0.0] * 9, 0.0, "The loss was not finite at step 0. The learning rate was 0."),
        ([round(0.7**i, 4) for i in range(50)], 1e-3, None),
        ([2.3] * 9, 0.0, "The model did not train: the learning rate is 0 throughout, and the loss does not fall."),
        (HEALTHY, 0.0, None),
    ],
)
def test_zeros_are_read_beside_the_learning_rate(losses, rate, failure):
    assert verdicts(table("step,loss,lr", [(i, loss, rate) for i, loss in enumerate(losses)]))[0].failure == failure


@pytest.mark.parametrize(("second_peak", "failed"), [(0.1, False), (1.0, True)])
def test_a_warm_restart_from_which_the_loss_recovers_is_no_divergence(second_peak, failed):
    rates = [peak * (1 - i / 300) for peak in (0.1, second_peak) for i in range(300)]
    [verdict] = verdicts(table("step,loss,lr", zip(range(600), HEALTHY + scaled(HEALTHY, 0.9, 0), rates, strict=True)))
    assert bool(verdict.failure) == failed
    assert verdict.failure.endswith("was 1 and rising.") if failed else "restarted" in verdict.notes[0]


@pytest.mark.parametrize("start", [[1e9], [2e32, 3e32], [1e5] * 12], ids=len)
@pytest.mark.parametrize("losses", [FALL, HEALTHY], ids=["short", "long"])
def test_huge_first_losses_do_not_hide_the_rise_in_which_a_log_ends(start, losses):
    assert verdicts(by_step(start + losses))[0].failure is None
    assert verdicts(by_step(start + losses + [9.0] * 4))[0].failure
