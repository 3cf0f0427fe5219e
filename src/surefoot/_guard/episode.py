"""Decides what each rollback in a bout of trouble does. Pure, so every rank decides alike."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# The cause of trouble comes a little before its first sign.
_MARGIN_STEPS = 10
# Trouble is over when the run has gone this many snapshot intervals past the point where it struck.
_CALM_INTERVALS = 5
# A loss that is high from the first step after a rollback points to a run of bad data, which is waited out this long.
_BAD_DATA_STEPS = 200

Trouble = Literal["divergence", "damage", "skips"]


class Plan(NamedTuple):
    move: Literal["first", "wait", "go further", "stop"]
    onset: int
    #: The snapshot should be no newer than this step.
    latest: int
    #: Whether no step since the last rollback has looked normal.
    unbroken: bool


@dataclass
class Episode:
    """One bout of trouble and its rollbacks. The fields are stored in checkpoints."""

    tries: int = 0
    first_onset: int = 0
    #: The steps of the last rollback that followed healthy steps, of the latest, and of the latest's snapshot.
    burst_step: int = 0
    latest_step: int = 0
    restored_step: int = 0
    over_at: int = 0
    #: The median and the highest rate before the first onset.
    rates_before: list[float] = field(default_factory=list)

    def plan(self, step: int, onset: int, trouble: Trouble, max_tries: int) -> Plan:
        if not self.tries:
            return Plan("first", onset, onset - _MARGIN_STEPS, unbroken=False)
        # The onset of a divergence is the last good step, and that of skips the first bad one.
        unbroken = trouble != "damage" and onset <= self.latest_step + (trouble == "skips")
        if unbroken:  # a restored detector remembers a last good step from before the rollback
            onset = max(onset, self.latest_step)
        latest = onset - _MARGIN_STEPS
        if unbroken and trouble == "divergence" and step - self.burst_step <= _BAD_DATA_STEPS:
            return Plan("wait", onset, min(latest, self.restored_step), unbroken)
        if self.tries >= max_tries:
            return Plan("stop", onset, latest, unbroken)
        return Plan("go further", onset, min(latest, self.restored_step - 1), unbroken)

    def note_rollback(self, plan: Plan, step: int, restored: int, snapshot_every: int) -> None:
        self.tries += plan.move != "wait"
        if not plan.unbroken:
            self.burst_step = step
        self.latest_step, self.restored_step = step, restored
        self.over_at = step + (step - restored) + _CALM_INTERVALS * snapshot_every
