import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot._detect import Detector
from tests.detect.curves import events_in, failures, falling, kinds, scaled


def test_a_healthy_curve_has_no_events_and_stays_settled():
    detector = Detector()
    for row in enumerate(falling(5000)):
        assert detector.update(*row) is None
        assert not detector.unsettled


@pytest.mark.parametrize(("factor", "length"), [(1.3, 1), (1.2, 5), (2.3, 30), (1e6, 10)])
def test_a_brief_rise_is_one_spike_however_high(factor, length):
    losses = falling(3000)
    (spike,) = events_in(enumerate(scaled(losses, factor, 2000, 2000 + length)))
    assert (spike.kind, spike.onset) == ("spike", 2000)
    assert spike.step <= 2002
    assert spike.baseline == pytest.approx(losses[1999], rel=0.03)


def test_a_great_spike_does_not_hide_later_trouble():
    losses = scaled(scaled(scaled(falling(2000), 1e9, 1000, 1001), 2, 1200, 1201), 3, 1400)
    assert kinds(events_in(enumerate(losses))) == ["spike", "spike", "spike", "divergence"]


@pytest.mark.parametrize(("factor", "within"), [(1.1, 800), (1.5, 150), (2.3, 60), (100, 20)])
def test_a_lasting_rise_is_one_divergence_found_sooner_the_higher_it_is(factor, within):
    detector = Detector()
    (event,) = failures(events_in(enumerate(scaled(falling(9000), factor, 8000)), detector))
    assert event.kind == "divergence"
    assert 7995 <= event.onset < 8000 < event.step <= 8000 + within
    assert detector.unsettled


def test_a_run_that_recovers_settles_and_can_diverge_again():
    detector = Detector()
    rows = list(enumerate(scaled(scaled(falling(3000), 4, 1000, 1200), 4, 2000)))
    assert kinds(failures(events_in(rows[:1220], detector))) == ["divergence"]
    assert not detector.unsettled
    assert kinds(failures(events_in(rows[1220:], detector))) == ["divergence"]


@pytest.mark.parametrize("start", [0, 50, 2000])
@pytest.mark.parametrize("growth", [1.05, 1.5])
def test_an_explosion_is_caught_within_tens_of_steps(start, growth):
    losses = [loss * growth ** max(step - start, 0) for step, loss in enumerate(falling(start + 200))]
    (event,) = failures(events_in(enumerate(losses)))
    assert event.kind == "divergence"
    assert event.onset <= start + 5
    assert event.step <= start + 70


def test_a_creeping_rise_does_not_become_the_baseline():
    losses = [loss + max(step - 3000, 0) / 4000 for step, loss in enumerate(falling(8000))]
    assert kinds(failures(events_in(enumerate(losses)))) == ["divergence"]


def test_a_log_of_a_dozen_rows_far_apart_can_show_a_divergence():
    steps, healthy = (
        range(500, 6500, 500),
        [2.0, 1.6, 1.45, 1.38, 1.33, 1.31, 1.28, 1.29, 1.25, 1.24, 1.25, 1.2],
    )
    assert events_in(zip(steps, healthy, strict=True)) == []
    (event,) = events_in(zip(steps, scaled(healthy, 4, 8), strict=True))
    assert (event.kind, event.onset, event.step) == ("divergence", 4000, 6000)


def test_a_steep_gradient_moves_the_onset_back_to_before_it():
    rows = [(step, loss, 50 if step >= 990 else 1) for step, loss in enumerate(scaled(falling(1100), 3, 1000))]
    assert failures(events_in(rows))[0].onset == 989
    assert failures(events_in(row[:2] for row in rows))[0].onset == 999


def test_steep_gradients_alone_are_no_event():
    assert events_in((step, loss, 1 if step % 97 else 30) for step, loss in enumerate(falling(2000))) == []


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_each_stretch_of_non_finite_losses_is_one_event(bad):
    losses = falling(300)
    losses[100:110] = losses[200:210] = [bad] * 10
    events = events_in(enumerate(losses))
    assert [event[:3] for event in events] == [("non_finite", 100, 100), ("non_finite", 200, 200)]


def test_a_nan_that_ends_an_explosion_has_the_explosions_onset():
    event = events_in(enumerate([*falling(100), 1e2, 1e5, 1e12, 1e30, math.nan]))[-1]
    assert event[:3] == ("non_finite", 104, 99)


@pytest.mark.parametrize(("last", "expected"), [(110, []), (299, [("non_finite", 120, 100)])])
def test_non_finite_gradient_norms_count_once_they_outlast_a_loss_scalers(last, expected):
    rows = [(step, loss, math.nan if 100 <= step <= last else 1.0) for step, loss in enumerate(falling(300))]
    assert [event[:3] for event in events_in(rows)] == expected


@pytest.mark.parametrize("value", [0.0, 1.0, -3.0])
def test_a_constant_loss_has_no_events(value):
    assert events_in(enumerate([value] * 500)) == []


def test_after_a_reset_a_higher_loss_is_normal():
    detector = Detector()
    rows = list(enumerate(scaled(falling(2000), 3, 1000)))
    events_in(rows[:1000], detector)
    detector.reset()
    assert events_in(rows[1000:], detector) == []


@given(power=st.integers(-60, 60), seed=st.integers(0, 100))
def test_the_unit_of_the_loss_does_not_matter(power, seed):
    losses = scaled(scaled(falling(500, seed=seed), 2, 200, 203), 3, 400)
    events = [event[:3] for event in events_in(enumerate(scaled(losses, 2.0**power, 0)))]
    assert events == [event[:3] for event in events_in(enumerate(losses))]
    assert events[-1][0] == "divergence"


@pytest.mark.parametrize("offset", [-1000, -10, -3, 100])
def test_an_offset_neither_hides_a_blow_up_nor_makes_one(offset):
    def shifted(losses):
        return events_in(enumerate(loss + offset for loss in losses))

    assert shifted(falling(2000)) == []
    assert kinds(failures(shifted(scaled(falling(2000), 4, 1000)))) == ["divergence"]


@pytest.mark.parametrize("offset", [-10, 0, 10])
def test_an_offset_does_not_hide_the_loss_of_all_progress(offset):
    losses = [loss / 5 + offset for loss in falling(100, noise=0.2)]
    (event,) = failures(events_in(enumerate([*losses, *[losses[0]] * 40])))
    assert (event.kind, event.onset <= 100 < event.step) == ("divergence", True)


@given(cut=st.integers(0, 400))
def test_a_detector_resumes_exactly_from_its_state(cut):
    losses = scaled(scaled(scaled(falling(400), 2, 100, 105), math.nan, 150, 170), 3, 300, 360)
    rows = [(step, loss, 1 + step % 3) for step, loss in enumerate(losses)]
    whole, first, second = Detector(), Detector(), Detector()
    expected = events_in(rows, whole)
    events = events_in(rows[:cut], first)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert repr(events + events_in(rows[cut:], second)) == repr(expected)
    assert second.state_dict() == whole.state_dict()


def test_a_state_is_a_copy_both_ways():
    detector = Detector()
    state = detector.state_dict()
    events_in(enumerate(falling(50)), detector)
    detector.load_state_dict(state)
    events_in(enumerate(falling(50)), detector)
    assert state == Detector().state_dict()


def test_a_state_of_another_version_is_refused():
    with pytest.raises(ValueError, match="version 2"):
        Detector().load_state_dict(Detector().state_dict() | {"version": 2})


@given(st.lists(st.tuples(st.integers(1, 1000), st.floats(), st.none() | st.floats(min_value=0)), min_size=20))
def test_any_readings_leave_a_finite_state_and_no_onset_after_its_step(readings):
    detector, step = Detector(), 0
    for gap, loss, grad_norm in readings:
        step += gap
        if event := detector.update(step, loss, grad_norm):
            assert event.onset <= event.step == step
    json.dumps(detector.state_dict(), allow_nan=False)


HUGE_STARTS = {
    "one": [1e30],
    "two": [2e32, 3e32],
    "after the first update": [10.0, 1e9, 1e7],
    "four": [5e3] * 4,
    "an aborted start": [1e20 * (1 + step % 3) for step in range(120)],
    "a fall by halves": [1e15 / 2**step for step in range(45)],
}


@pytest.mark.parametrize("start", HUGE_STARTS.values(), ids=HUGE_STARTS)
def test_huge_first_losses_neither_hide_a_divergence_nor_make_one(start):
    assert events_in(enumerate(start + falling(600))) == []
    (event,) = failures(events_in(enumerate(start + scaled(falling(600), 100, 400))))
    assert (event.kind, event.onset - len(start)) == ("divergence", pytest.approx(399, abs=3))


@pytest.mark.parametrize(
    "fall", [[1.0] * 3, [1e6] * 3, [1e6 * 0.95**step for step in range(600)]], ids=["at once", "unscaled", "slowly"]
)
def test_an_exact_fit_may_rise_a_thousandfold(fall):
    assert events_in(enumerate(fall + scaled(scaled(falling(600), 1e-9, 0), 1000, 400))) == []


@pytest.mark.parametrize("cut", range(16))
def test_a_detector_resumes_exactly_among_huge_first_losses(cut):
    rows, whole, first, second = list(enumerate([1e30] * 7 + falling(30))), Detector(), Detector(), Detector()
    events_in(rows, whole)
    events_in(rows[:cut], first)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    events_in(rows[cut:], second)
    assert second.state_dict() == whole.state_dict()
