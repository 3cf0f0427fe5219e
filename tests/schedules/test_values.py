import math
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot import TrainingDiverged, schedules
from surefoot.schedules import (
    ByName,
    Cosine,
    Cyclical,
    Factor,
    Fixed,
    Linear,
    MultiFactor,
    PolynomialDecay,
    WarmUp,
)

VALUES = [
    (Fixed(0.3), {0: 0.3, 999: 0.3}),
    (Factor(1, factor=0.5), {0: 1, 3: 0.125}),
    (Factor(1, factor=0.5, floor=0.2), {2: 0.25, 3: 0.2, 5000: 0.2}),
    (Factor(1, factor=0.5, steps=2), {1: 0.5, 9: 0.25}),
    (MultiFactor(1, factor=0.5, milestones=[100, 250, 500]), {100: 1, 101: 0.5, 251: 0.25, 501: 0.125}),
    (Linear(1, slope=-0.1, limit=0.25), {5: 0.5, 8: 0.25}),
    (Linear(0, slope=0.1, limit=0.25), {2: 0.2, 8: 0.25}),
    (Linear(0, slope=0.1, steps=3), {2: 0.2, 8: 0.3}),
    (Cosine(0.5, final=0.01, steps=200), {0: 0.5, 20: 0.488, 100: 0.255, 150: 0.0818, 300: 0.01}),
    (PolynomialDecay(1, final=0.2, steps=10), {0: 1, 5: 0.4, 10: 0.2, 99: 0.2}),
    (PolynomialDecay(1, steps=10, power=1), {3: 0.7}),
    (Cyclical(0.01, peak=0.1, up=100), {10: 0.019, 100: 0.1, 380: 0.028}),
    (Cyclical(0.01, peak=0.1, up=100, down=50), {130: 0.046, 380: 0.082}),
    (Cyclical(0.01, peak=0.1, up=100, halve=True), {380: 0.019, 460: 0.0235}),
    (Cyclical(0.01, peak=0.1, up=100, gamma=0.999), {50: 0.0528, 380: 0.0223}),
    (Cyclical(0, peak=1, up=2, scale=Linear(0, slope=1)), {2: 1, 6: 2}),
    (Cyclical(0, peak=1, up=2, scale=Linear(0, slope=1), scale_by="step"), {2: 2, 6: 6}),
    (WarmUp(Factor(1, factor=0.5), steps=4), {0: 0, 1: 0.25, 4: 1, 5: 0.5}),
    (WarmUp(Fixed(1), steps=4, begin=0.2), {0: 0.2, 2: 0.6}),
    (WarmUp(Factor(1, factor=0.5), steps=4, begin=0.2, mode="constant"), {0: 0.2, 3: 0.2, 4: 1, 6: 0.25}),
    (WarmUp(Factor(1, factor=0.5)), {0: 1, 1: 0.5}),
    (ByName({"head": 1.0}, default=Factor(1, factor=0.5)), {2: 0.25}),
]
SCHEDULES = [schedule for schedule, _ in VALUES]


@pytest.mark.parametrize(("schedule", "expected"), VALUES, ids=repr)
def test_values_are_those_of_the_formula(schedule, expected):
    assert {step: schedule(step) for step in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_pickle_and_repr_both_rebuild_the_schedule(schedule):
    assert pickle.loads(pickle.dumps(schedule)) == schedule
    assert eval(repr(schedule), vars(schedules)) == schedule


@given(st.sampled_from(SCHEDULES), st.lists(st.integers(0, 10**6), min_size=2))
def test_the_order_of_calls_does_not_matter(schedule, steps):
    assert [schedule(step) for step in steps] == [schedule(step) for step in reversed(steps)][::-1]


@given(st.integers(0, 50), st.integers(0, 500))
def test_warm_up_delays_any_callable_by_its_length(steps, step):
    assert WarmUp(lambda n: 1 / (n + 1), steps=steps)(step + steps) == 1 / (step + 1)


def test_a_value_is_looked_up_by_name():
    schedule = ByName({"head": Linear(0, slope=1)}, default=0.5)
    assert (schedule(3, "head"), schedule(3, "body")) == (3, 0.5)


def test_editing_the_milestones_afterwards_changes_nothing():
    milestones = [5]
    schedule = MultiFactor(1, factor=0.5, milestones=milestones)
    milestones.clear()
    assert schedule(6) == 0.5


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("step", [0, 3, 10, 50])
def test_a_non_finite_value_raises_during_and_after_warm_up(bad, step):
    with pytest.raises(TrainingDiverged, match=f"at step {step}"):
        WarmUp(lambda n: bad, steps=10)(step)


def test_overflow_is_a_divergence():
    schedule = Factor(1, factor=10)
    assert schedule(300) == pytest.approx(1e300)
    with pytest.raises(TrainingDiverged, match="gives inf at step 400"):
        schedule(400)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Fixed(math.nan), "value must be a finite number"),
        (lambda: Fixed("0.1"), "value must be a finite number"),
        (lambda: Fixed(1)(-1), "cannot be -1"),
        (lambda: Factor(1, factor=0), "factor must be above 0"),
        (lambda: Factor(1, factor=0.5, floor=2), "floor"),
        (lambda: MultiFactor(1, factor=0.5, milestones=[5, 5]), "must increase"),
        (lambda: MultiFactor(1, factor=0.5, milestones=[-1]), "milestone must be an integer"),
        (lambda: Linear(1, slope=0.1, limit=0), "never reaches"),
        (lambda: Cosine(1, steps=0), "steps must be an integer of at least 1"),
        (lambda: Cosine(1, steps=2.5), "steps must be an integer"),
        (lambda: PolynomialDecay(1, steps=5, power=-1), "power"),
        (lambda: Cyclical(1, peak=0.5, up=5), "peak"),
        (lambda: Cyclical(0, peak=1, up=5, down=0), "down"),
        (lambda: Cyclical(0, peak=1, up=5, gamma=2), "gamma"),
        (lambda: Cyclical(0, peak=1, up=5, scale_by="epoch"), "scale_by"),
        (lambda: WarmUp(Fixed(1), steps=-1), "steps"),
        (lambda: WarmUp(Fixed(1), begin=math.inf), "begin"),
        (lambda: WarmUp(Fixed(1), mode="cubic"), "mode"),
        (lambda: WarmUp(0.1), r"use Fixed"),
        (lambda: ByName({"a": math.nan}, default=1), "finite"),
    ],
)
def test_senseless_arguments_are_refused(build, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        build()


def test_pure_schedules_do_not_load_torch():
    code = "import sys, surefoot.schedules as s; s.WarmUp(s.Fixed(1))(0); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
