"""Decides what to do about a finding. These are pure functions, so every rank decides alike."""

from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot._incidents.incident import Action
from surefoot._options import RECENT_STEPS, Options
from surefoot._recovery import RollbackPlan, RollbackReason
from surefoot._step import Finding

#: The longest stretch of bad data that is waited out.
MAX_WAITING_STEPS = 2000
#: Meanwhile one step in so many is replayed.
WAITING_STEPS_PER_REPLAY = 20


class Decision(NamedTuple):
    action: Action
    #: Why, as a sentence, where the options alone do not say.
    reason: str = ""
    #: For a rollback, why, and the step at which that began.
    goes_back_for: tuple[RollbackReason, int] | None = None
    #: The rollback to carry out. A stop may have one too, so that it leaves a good model.
    rollback: RollbackPlan | None = None
    #: Whether a fault is past the limits on skips, and is skipped because the weights are healthy.
    waits: bool = False
    #: Whether the run would have been stopped, and is left to its script.
    lost: bool = False


class Facts(NamedTuple):
    """What has been found out for a decision."""

    #: Whether the weights still work on the last good batch. It is looked into only where `would_wait`.
    weights_work: bool = False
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

    def counting(self, fault: Finding, step: int, options: Options) -> "SkipCounter":
        """Too many dropped samples weigh as much as too many skipped steps."""
        counter = self.with_fault(step)
        if fault.past_limit:
            counter.recent = list(range(step - int(options.max_skip_share * RECENT_STEPS), step + 1))
        return counter

    def is_past_limits(self, options: Options) -> bool:
        return self.in_a_row > options.max_consecutive_skips or len(self.recent) / RECENT_STEPS > options.max_skip_share


def decide(finding: Finding, step: int, skips: SkipCounter, options: Options, facts: Facts) -> Decision:
    """Choose the action for a finding at `step`, which `skips` counts if it is a fault."""
    if finding.kind == "warning":
        return Decision("warn")
    if finding.kind == "spike":
        return Decision("record" if not finding.harmful else "warn" if finding.clipped else options.on_spike)
    if finding.kind == "divergence":
        if options.on_divergence == "rollback":
            return Decision("rollback", goes_back_for=("divergence", finding.onset or 0))
        return Decision("stop" if options.on_divergence == "stop" else "warn")

    if options.on_fault == "stop":
        return Decision("stop")
    onset, reason = step - skips.in_a_row + 1, ""
    if not finding.damaged:
        if finding.past_limit:
            onset, reason = max(skips.recent[0], 0), finding.past_limit
        elif skips.in_a_row > options.max_consecutive_skips:
            limit = f"max_consecutive_skips={options.max_consecutive_skips}"
            reason = f"That makes {skips.in_a_row} bad steps in a row ({limit})."
        elif len(skips.recent) / RECENT_STEPS > options.max_skip_share:
            onset, limit = skips.recent[0], f"max_skip_share={options.max_skip_share}"
            reason = f"That makes {len(skips.recent)} bad steps of the last {RECENT_STEPS} ({limit})."
        else:
            return Decision("warn" if finding.applied else "skip")
        if would_wait(finding, skips, options) and facts.weights_work:
            reason = "The weights still work on earlier batches, so the guard waits for good data."
            return Decision("skip", reason, waits=True)
    if options.on_fault == "rollback":
        return Decision("rollback", reason, ("damage" if finding.damaged else "skips", onset))
    return Decision("stop", reason) if facts.can_stop else Decision("skip", reason, lost=True)


def would_wait(finding: Finding, skips: SkipCounter, options: Options) -> bool:
    """Return whether a fault is waited out if the weights still work."""
    is_skippable = finding.kind == "fault" and options.on_fault != "stop" and not (finding.damaged or finding.applied)
    # No later batch can mend a state that the loop carries.
    is_skippable &= not (finding.past_limit or (finding.root_cause and finding.root_cause.kind == "carried_state"))
    return is_skippable and skips.is_past_limits(options) and skips.in_a_row <= MAX_WAITING_STEPS


def with_plan(decision: Decision, plan: RollbackPlan, finding: Finding, facts: Facts) -> Decision:
    """Return a decision to roll back with its plan, after which training may have to end."""
    is_lost = not (plan.can_continue or facts.can_stop) and finding.kind == "fault"
    action: Action = "rollback" if plan.can_continue else "skip" if is_lost else "stop"
    return decision._replace(action=action, rollback=plan, lost=is_lost)
