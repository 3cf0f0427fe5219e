"""The policy alone, as a table."""

from dataclasses import fields
from inspect import signature

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot import Guard
from surefoot._guard.policy import MAX_WAITING_STEPS, Facts, SkipCounter, decide, with_plan
from surefoot._options import Options
from surefoot._recovery import RollbackPlan
from surefoot._step import Finding

STEP = 5000
ONE, STREAK = SkipCounter(1, [STEP]), SkipCounter(11, [*range(STEP - 10, STEP + 1)])
OFTEN, ENDLESS = SkipCounter(1, [*range(STEP - 50, STEP + 1, 2)]), SkipCounter(MAX_WAITING_STEPS + 1, [STEP])
FAULT, SPIKE, DIVERGENCE = {"kind": "fault"}, {"kind": "spike"}, {"kind": "divergence", "onset": 4900}
DAMAGE, APPLIED = FAULT | {"damaged": True}, FAULT | {"applied": True}


def decision(finding, skips=ONE, *, snapshot=True, wait=False, **options):
    defaults = {field.name: signature(Guard).parameters[field.name].default for field in fields(Options)}

    def plan_rollback(reason, onset):
        return RollbackPlan(
            onset=onset,
            snapshot_step=0 if snapshot else None,
            can_continue=snapshot,
            why_not=reason,
            strategy=None,
            snapshot=None,
        )

    found, facts = Finding(harm="", **finding), Facts(weights_work=wait)
    result = decide(found, STEP, skips, Options(**defaults | options), facts)
    return with_plan(result, plan_rollback(*result.goes_back_for), found, facts) if result.goes_back_for else result


@pytest.mark.parametrize(
    ("finding", "skips", "settings", "action"),
    [
        (FAULT, ONE, {}, "stop"),
        (FAULT, ONE, {"on_fault": "skip"}, "skip"),
        (FAULT, ONE, {"on_fault": "rollback"}, "skip"),
        (FAULT, ONE, {"on_fault": "skip", "max_consecutive_skips": 0}, "stop"),
        (APPLIED, ONE, {"on_fault": "skip"}, "warn"),
        (FAULT, STREAK, {"on_fault": "skip"}, "stop"),
        (FAULT, STREAK, {"on_fault": "skip", "max_consecutive_skips": 11}, "skip"),
        (FAULT, OFTEN, {"on_fault": "skip"}, "stop"),
        (FAULT, STREAK, {"on_fault": "skip", "wait": True}, "skip"),
        (FAULT, ENDLESS, {"on_fault": "skip", "wait": True}, "stop"),
        (FAULT, STREAK, {"on_fault": "rollback"}, "rollback"),
        (FAULT, STREAK, {"on_fault": "rollback", "snapshot": False}, "stop"),
        (DAMAGE, ONE, {"on_fault": "skip", "wait": True}, "stop"),
        (DAMAGE, ONE, {"on_fault": "rollback"}, "rollback"),
        (SPIKE, ONE, {}, "warn"),
        (SPIKE, STREAK, {"on_spike": "skip"}, "skip"),
        (SPIKE | {"harmful": False}, ONE, {"on_spike": "skip"}, "record"),
        (DIVERGENCE, ONE, {}, "warn"),
        (DIVERGENCE, ONE, {"on_divergence": "stop"}, "stop"),
        (DIVERGENCE, ONE, {"on_divergence": "rollback"}, "rollback"),
        (DIVERGENCE, ONE, {"on_divergence": "rollback", "snapshot": False}, "stop"),
        ({"kind": "warning"}, STREAK, {}, "warn"),
    ],
)
def test_the_action(finding, skips, settings, action):
    assert decision(finding, skips, **settings).action == action


@pytest.mark.parametrize(
    ("finding", "skips", "reason", "onset"),
    [
        (FAULT, STREAK, "skips", STEP - 10),
        (FAULT, OFTEN, "skips", STEP - 50),
        (DAMAGE, ONE, "damage", STEP),
        (DIVERGENCE, ONE, "divergence", 4900),
    ],
)
def test_a_rollback_goes_back_to_before_the_trouble(finding, skips, reason, onset):
    plan = decision(finding, skips, on_fault="rollback", on_divergence="rollback").rollback
    assert (plan.why_not, plan.onset) == (reason, onset)


@given(st.integers(1, 3000), st.sampled_from(["stop", "skip", "rollback"]), st.booleans(), st.booleans())
def test_training_never_goes_on_from_a_damaged_state(in_a_row, policy, snapshot, wait):
    result = decision(DAMAGE, SkipCounter(in_a_row, [STEP]), on_fault=policy, snapshot=snapshot, wait=wait)
    assert result.action == "stop" or (result.action == "rollback" and result.rollback.snapshot_step is not None)
