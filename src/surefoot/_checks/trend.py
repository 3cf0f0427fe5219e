"""What is usual for one optimizer's loss, from the first step on.

The detector decides what is reported. This gives experiments their yardsticks, and says when to run one early.
"""

import math
from collections import deque

from surefoot._records import StepMetrics

_RECENT_STEPS = 64
_STEPS_TO_KNOW_NOISE = 5
#: How far the loss must rise above the first one, and by which step, for the start of a run to have failed.
_FAILED_STARTS = ((5.0, 12), (1.5, 48))
_STEPS_OF_FAILED_START = 10


class LossTrend:
    """Running estimates over the steps before the current one."""

    def __init__(self) -> None:
        self.recent: deque[StepMetrics] = deque(maxlen=_RECENT_STEPS)
        self.steps = 0
        self.first = math.nan
        #: A moving average of the loss, and the best such average, which rises only slowly.
        self.level = self.best = math.nan
        #: The mean change from one step to the next.
        self.noise = 0.0
        self.grad_norm = 0.0
        #: The learning rate when the loss was at its best, and the highest at which it has improved.
        self.best_lr = self.proven_lr = 0.0

    @property
    def margin(self) -> float:
        """The rise that is more than noise and more than a hard batch."""
        if self.steps < _STEPS_TO_KNOW_NOISE:
            return 4 * abs(self.best)
        return max(6 * self.noise, 0.25 * abs(self.best), 0.1 * (self.first - self.best))

    @property
    def is_starting(self) -> bool:
        """Whether `failed_start` may still say yes."""
        return self.steps <= _FAILED_STARTS[-1][1]

    def is_calm(self, loss: float) -> bool:
        """Return whether a step with this loss belongs to the run at its best."""
        if not self.steps:
            return math.isfinite(loss)
        return loss - self.best <= self.margin / 2 and self.level - self.best <= max(self.noise, abs(self.best) / 100)

    def is_unusual(self, grad_norm: float | None) -> bool:
        """Return whether the loss is drifting up, or the gradient has been large twice in a row."""
        large = 2.5 * self.grad_norm or math.inf
        is_large = (grad_norm or 0) > large and (self.recent[-1].grad_norm or 0) > large
        return is_large or self.level - self.best > self.margin / 3

    def is_jump(self, loss: float) -> bool:
        """Return whether a loss is far above that of the steps just before it."""
        return loss - self.level > self.margin

    def failed_start(self) -> float | None:
        """Return by what factor the loss has stayed above the first one, if it left that in the first few steps."""
        factor = next((factor for factor, steps in _FAILED_STARTS if steps == self.steps), None)
        if factor is None or not self.first > 0:
            return None
        losses = [metrics.loss for metrics in self.recent if metrics.loss is not None]
        lasting = min(losses[-_STEPS_OF_FAILED_START:]) / self.first
        return lasting if min(lasting, max(losses[:_STEPS_TO_KNOW_NOISE]) / self.first) > factor else None

    def accept_rise(self) -> None:
        """Take the recent losses as usual from now on."""
        losses = sorted(metrics.loss for metrics in list(self.recent)[-5:] if metrics.loss is not None)
        if losses:
            self.best = self.level = losses[len(losses) // 2]

    def add(self, metrics: StepMetrics) -> None:
        """Take a step whose update was applied."""
        _, loss, grad_norm, lr = metrics
        previous = self.recent[-1].loss if self.recent else None
        self.recent.append(metrics)
        if loss is None or not math.isfinite(loss):
            return
        if not self.steps:
            self.first = self.level = self.best = loss
        margin = self.margin
        self.steps += 1
        weight = max(2 / (self.steps + 1), 0.1)
        if loss - self.best <= margin:
            if previous is not None and abs(loss - previous) < math.inf:
                change = abs(loss - previous) if previous - self.best <= margin else self.noise
                self.noise += max(1 / self.steps, 0.05) * (change - self.noise)
            if grad_norm and grad_norm < math.inf:
                usual = self.grad_norm or grad_norm
                self.grad_norm = usual + weight * (min(grad_norm, 5 * usual) - usual)
        self.level += weight * min(loss - self.level, margin or math.inf)
        if self.level <= self.best:
            self.best, self.best_lr = self.level, lr or 0.0
            self.proven_lr = max(self.proven_lr, self.best_lr)
        else:
            # The first loss is only one batch's, so the first few steps may still correct it.
            settling = self.steps <= _STEPS_TO_KNOW_NOISE and loss - self.best <= margin
            self.best += (self.level - self.best) / (1 if settling else min(self.steps + 200, 2000))
