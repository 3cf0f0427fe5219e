"""Decides what to do about trouble. Pure functions of numbers, so every rank decides alike."""

from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot._guard.options import RECENT_STEPS, Options
from surefoot._incidents.incident import Action


class Decision(NamedTuple):
    action: Action
    #: Why skipping was not enough, as a sentence.
    reason: str = ""


@dataclass
class Tally:
    """The faults that count towards the limits. The fields are stored in checkpoints."""

    in_a_row: int = 0
    recent: list[int] = field(default_factory=list)

    def count(self, step: int) -> None:
        self.in_a_row += 1
        self.recent = [earlier for earlier in self.recent if earlier > step - RECENT_STEPS] + [step]


def decide_fault(options: Options, tally: Tally, *, damaged: bool, applied: bool) -> Decision:
    """Decide on a fault that `tally` already counts. `applied` means that its update cannot be taken back."""
    if options.on_fault == "stop":
        return Decision("stop")
    escalation: Action = "rollback" if options.on_fault == "rollback" else "stop"
    if damaged:
        return Decision(escalation)
    if tally.in_a_row > options.max_consecutive_skips:
        limit = f"max_consecutive_skips={options.max_consecutive_skips}"
        return Decision(escalation, f"That makes {tally.in_a_row} bad steps in a row ({limit}).")
    if len(tally.recent) / RECENT_STEPS > options.max_skip_share:
        limit = f"max_skip_share={options.max_skip_share}"
        return Decision(escalation, f"That makes {len(tally.recent)} bad steps of the last {RECENT_STEPS} ({limit}).")
    return Decision("warn" if applied else "skip")
