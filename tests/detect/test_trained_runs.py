import pytest

from surefoot._detect import Detector
from tests.detect.curves import events_in, failures
from tests.detect.runs import HEALTHY, STEADY, train


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_quiet_and_mostly_settled(name):
    detector, events, unsettled = Detector(), [], 0
    for row in (rows := train(*HEALTHY[name], steps=650, seed=10)):
        events += events_in([row], detector)
        unsettled += detector.unsettled
    assert events == []
    assert unsettled < 650 / 4
    assert events_in((step, 1e6 * loss, norm) for step, loss, norm in rows) == []  # as with unscaled targets


@pytest.mark.parametrize("at", [60, 300])
@pytest.mark.parametrize("trouble", ["rate", "garbage", "data"])
@pytest.mark.parametrize("name", STEADY)
def test_trouble_is_caught_within_tens_of_steps_and_dated_no_later_than_it_began(name, trouble, at):
    rows = train(*STEADY[name], steps=at + 40, seed=10, trouble=trouble, at=at)
    event = failures(events_in(rows))[0]
    assert at - 15 <= event.onset <= at <= event.step
