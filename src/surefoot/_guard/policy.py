"""Decides what to do about a finding. It changes nothing, every rank decides alike, and nothing overrides it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot._incidents.incident import Action
from surefoot._options import RECENT_STEPS, Options
from surefoot._recovery import RollbackPlan, RollbackReason
from surefoot._step import Finding

#: The longest stretch of bad data that is waited out.
MAX_WAITING_STEPS = 2000


class Decision(NamedTuple):
    action: Action
    #: Why, as a sentence, where the options alone do not say.
    reason: str = ""
    #: The rollback to carry out. A stop may have one too, so that it leaves a good model.
    rollback: RollbackPlan | None = None
    #: Whether a fault is past the limits on skips, and is skipped because the weights are healthy.
    waits: bool = False
    #: Whether the run would have been stopped, and is left to its script.
    lost: bool = False


class Possible(NamedTuple):
    """What can be done. These are functions because their answers cost time, and they change nothing."""

    plan_rollback: Callable[[RollbackReason, int], RollbackPlan]
    can_wait_for_good_data: Callable[[], bool]
    #: False where one run must not end the script.
    can_stop: bool = True


@dataclass
class SkipCounter:
    """The faults that count towards the limits. The fields are stored in checkpoints."""

    in_a_row: int = 0
    recent: list[int] = field(default_factory=list)

    def with_fault(self, step: int) -> "SkipCounter":
        recent = [earlier for earlier in self.recent if earlier > step - RECENT_STEPS]
        return SkipCounter(self.in_a_row + 1, [*recent, step])

    def is_past_limits(self, options: Options) -> bool:
        return self.in_a_row > options.max_consecutive_skips or len(self.recent) / RECENT_STEPS > options.max_skip_share


def decide(finding: Finding, step: int, skips: SkipCounter, options: Options, possible: Possible) -> Decision:
    """Choose the action for a finding at `step`. If it is a fault, `skips` already counts it."""
    if finding.kind == "warning":
        return Decision("warn")
    if finding.kind == "spike":
        return Decision("record" if not finding.harmful else "warn" if finding.clipped else options.on_spike)
    if finding.kind == "divergence":
        if options.on_divergence == "rollback":
            return _roll_back(possible.plan_rollback("divergence", finding.onset or 0))
        return Decision("stop" if options.on_divergence == "stop" else "warn")

    if options.on_fault == "stop":
        return Decision("stop")
    onset, reason = step - skips.in_a_row + 1, ""
    if not finding.damaged:
        if skips.in_a_row > options.max_consecutive_skips:
            limit = f"max_consecutive_skips={options.max_consecutive_skips}"
            reason = f"That makes {skips.in_a_row} bad steps in a row ({limit})."
        elif len(skips.recent) / RECENT_STEPS > options.max_skip_share:
            onset, limit = skips.recent[0], f"max_skip_share={options.max_skip_share}"
            reason = f"That makes {len(skips.recent)} bad steps of the last {RECENT_STEPS} ({limit})."
        else:
            return Decision("warn" if finding.applied else "skip")
        if skips.in_a_row <= MAX_WAITING_STEPS and not finding.applied and possible.can_wait_for_good_data():
            reason = "The weights still work on earlier batches, so the guard waits for good data."
            return Decision("skip", reason, waits=True)
    decision = Decision("stop", reason)
    if options.on_fault == "rollback":
        decision = _roll_back(possible.plan_rollback("damage" if finding.damaged else "skips", onset), reason)
    return decision if decision.action != "stop" or possible.can_stop else decision._replace(action="skip", lost=True)


def _roll_back(plan: RollbackPlan, reason: str = "") -> Decision:
    return Decision("rollback" if plan.can_continue else "stop", reason, plan)
