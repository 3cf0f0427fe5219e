"""Chooses how far back a rollback goes and what it changes. Pure, so every rank chooses alike."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from surefoot._records import Rollback, RootCause, StepMetrics
from surefoot._recovery.lr_backoff import LRLimits

# The cause of trouble comes a little before its first sign.
MARGIN_STEPS = 10
# Trouble is over when the run has gone this many snapshot intervals past the point where it began.
_CALM_INTERVALS = 5
# A loss that is high from the first step after a rollback points to a run of bad data, which is waited out this long.
_BAD_DATA_STEPS = 200
# With no root cause, the learning rate is blamed if it went on rising, this long and this much, while the loss rose.
# Damage and bad data raise the loss at once.
_SLOW_STEPS, _RISE = 50, 1.3

_ROLLBACKS_WORTH_TRYING = {Rollback.NEVER: 0, Rollback.ONCE: 1}

RollbackReason = Literal["divergence", "damage", "skips"]


@dataclass(frozen=True)
class RollbackAttempts:
    """The rollbacks for one trouble, which may return. The fields are stored in checkpoints."""

    tries: int = 0
    first_onset: int = 0
    #: The steps of the last rollback that followed healthy steps, of the latest, and of the latest's snapshot.
    burst_step: int = 0
    latest_step: int = 0
    restored_step: int = 0
    over_at: int = 0
    #: The median and the highest learning rate before the first onset.
    rates_before: list[float] = field(default_factory=list)

    def after_restoring(self, restored: int, snapshot_every: int) -> "RollbackAttempts":
        over_at = 2 * self.latest_step - restored + _CALM_INTERVALS * snapshot_every
        return replace(self, restored_step=restored, over_at=over_at)


@dataclass(frozen=True, kw_only=True)
class Strategy:
    onset: int
    #: The snapshot should be no newer than this step.
    latest: int
    #: The attempts and the limits on the learning rate from then on.
    attempts: RollbackAttempts
    limits: LRLimits
    #: Why training must stop afterwards, if it must, and otherwise what else the message should say.
    why_stop: str = ""
    remark: str = ""
    #: False where a loop that samples its batches would meet the same ones a third time.
    restores_rng: bool = True


def choose_strategy(
    attempts: RollbackAttempts,
    limits: LRLimits,
    *,
    step: int,
    onset: int,
    reason: RollbackReason,
    history: Sequence[StepMetrics],
    root_cause: RootCause | None,
    helps: Rollback,
    max_rollbacks: int,
) -> Strategy:
    if step >= attempts.over_at:
        rates = [metrics.lr for metrics in history if metrics.lr and metrics.step < onset]
        before = [statistics.median(rates), max(rates)] if rates else []
        attempts = RollbackAttempts(first_onset=onset, rates_before=before)
    returned = attempts.tries > 0
    # The onset of a divergence is the last good step, and that of skips the first bad one.
    never_recovered = returned and reason != "damage" and onset <= attempts.latest_step + (reason == "skips")
    if never_recovered:  # a restored detector remembers a last good step from before the rollback
        onset = max(onset, attempts.latest_step)
    counted = replace(attempts, latest_step=step, burst_step=attempts.burst_step if never_recovered else step)
    first = Strategy(onset=onset, latest=onset - MARGIN_STEPS, attempts=counted, limits=limits)

    if root_cause and attempts.tries >= _ROLLBACKS_WORTH_TRYING.get(helps, max_rollbacks + 1):
        return replace(first, why_stop="Rolling back cannot remove the cause, so change the program.")
    peak = max((metrics.lr for metrics in history if metrics.lr and metrics.step >= onset), default=0.0)
    is_slow = reason == "divergence" and not never_recovered and step - onset >= _SLOW_STEPS
    followed_lr = is_slow and peak > _RISE * max(attempts.rates_before, default=math.inf)
    is_lr = helps is Rollback.WITH_LOWER_LR if root_cause else followed_lr
    # A loss that is high on restored weights, before any update, is not the learning rate's doing.
    if never_recovered and reason == "divergence" and step - attempts.burst_step <= _BAD_DATA_STEPS:
        remark = "The loss has been high on every batch since the last rollback, so the data may be bad."
        return replace(first, latest=min(first.latest, attempts.restored_step), remark=remark, restores_rng=False)
    if attempts.tries >= max_rollbacks:
        rollbacks = f"{attempts.tries} rollbacks" if attempts.tries > 1 else "One rollback"
        return replace(first, why_stop=f"{rollbacks} did not cure it (max_rollbacks).")

    strategy = replace(first, attempts=replace(counted, tries=attempts.tries + 1))
    if returned:
        strategy = replace(strategy, latest=min(first.latest, attempts.restored_step - 1), restores_rng=False)
    made_no_update = never_recovered and reason == "skips"
    if made_no_update or helps is Rollback.WITH_SAME_LR or not (returned or is_lr):
        return strategy
    # A warm-up from the start of the run could have raised the learning rate this much since, and that is no jump.
    warm_up = (step + 1) / (attempts.first_onset + 1)
    limits = limits.lowered(
        attempts.rates_before,
        peak / warm_up,
        is_cause=is_lr or (reason == "divergence" and not never_recovered),
        suggested=root_cause.suggested_lr if root_cause and root_cause.confirmed else None,
    )
    return replace(strategy, limits=limits, remark=str(limits))
