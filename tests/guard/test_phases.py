import logging

import pytest

from surefoot import _step
from surefoot._step import Phase, StepState


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (Phase.REJECTED, Phase.UPDATING),
        (Phase.REJECTED, Phase.APPLIED),
        (Phase.IDLE, Phase.UPDATING),
        (Phase.UPDATING, Phase.IDLE),
    ],
)
def test_an_illegal_transition_is_an_error_in_tests_and_only_logged_in_a_run(before, after, monkeypatch, caplog):
    with pytest.raises(AssertionError, match=f"from {before.name} to {after.name}"):
        StepState(0, before).enter(after)

    monkeypatch.setattr(_step, "RAISES_ON_ILLEGAL_TRANSITION", False)
    with caplog.at_level(logging.DEBUG, "surefoot"):
        (step := StepState(0, before)).enter(after)
    assert (step.phase, len(caplog.records)) == (after, 1)
