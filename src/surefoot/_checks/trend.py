"""The latest steps of one optimizer, beside the baseline that judges them."""

import math
from collections import deque
from statistics import fmean, median

from surefoot._detect import Detector, is_huge
from surefoot._records import StepMetrics

_RECENT_STEPS = 64
#: By this step, the loss must have stayed so many times the first one for the start of a run to have failed.
_FAILED_STARTS = {12: 5.0, 48: 1.5}
_FIRST_STEPS, _STEPS_OF_FAILED_START = 5, 10
_STEPS_AFTER_PEAK, _STEPS_BEFORE_JUMP = 30, 5


class LossTrend:
    """Where the loss is now. What is usual comes from the detector's baseline, as it was before the current step."""

    def __init__(self) -> None:
        self.recent: deque[StepMetrics] = deque(maxlen=_RECENT_STEPS)
        self.steps, self.is_starting = 0, True
        #: The first loss, that of an untrained model, and a short moving average. The first two differ after huge
        #: first losses, whose fall shows that the run learns but is no measure of the progress that it can lose.
        self.first = self.untrained = self.level = math.nan
        #: The first gradient's norm times that of the weights, which unlike the loss has no constant in it.
        self.first_order_change = math.inf
        #: The baseline's loss, noise and gradient norm, and the rise that it takes for a jump.
        self.best = self.margin = math.nan
        self.noise = self.grad_norm = 0.0
        #: The learning rate when the loss was at its best, and the highest at which it has improved.
        self.best_lr = self.proven_lr = 0.0
        #: The highest learning rate, the step that first had it, and the highest level until soon after that.
        self.peak_lr, self.peak_step, self.level_at_peak = 0.0, 0, -math.inf

    @property
    def first_size(self) -> float:
        """The size of the first loss, without the part that no change of the weights can reach."""
        return min(abs(self.first), self.first_order_change or math.inf)

    def times_first(self, loss: float) -> float:
        """Return how many times the first loss another is, both without that part."""
        return 1 + (loss - self.first) / self.first_size

    @property
    def recent_loss(self) -> float | None:
        losses = [metrics.loss for metrics in list(self.recent)[-5:] if metrics.loss is not None]
        return median(losses) if losses else None

    def mean_losses(self) -> tuple[float, float]:
        """Return the mean loss of the earlier and of the later half of the recent steps."""
        losses = [metrics.loss for metrics in self.recent if metrics.loss is not None]
        half = len(losses) // 2
        return (fmean(losses[:half]), fmean(losses[half:])) if half else (math.nan, math.nan)

    def is_calm(self, loss: float) -> bool:
        """Return whether a step with this loss belongs to the run at its best."""
        if not self.steps:
            return math.isfinite(loss)
        return loss - self.best <= self.margin / 2 and self.level - self.best <= max(self.noise, self.margin / 25)

    def is_unusual(self, grad_norm: float | None) -> bool:
        """Return whether the loss is drifting up, or the gradient has been large twice in a row."""
        large = 2.5 * self.grad_norm or math.inf
        is_large = (grad_norm or 0) > large and (self.recent[-1].grad_norm or 0) > large
        return is_large or self.level - self.best > self.margin / 3

    def highest_loss(self, largest_grad_norm: float) -> float:
        """Return the size of the largest recent loss, among the steps whose gradient was no larger than this."""
        usual = [abs(row.loss or 0) for row in self.recent if (row.grad_norm or 0) <= largest_grad_norm]
        return max([*usual, abs(self.best) + 3 * self.noise if math.isfinite(self.best) else 0])

    def failed_start(self) -> float | None:
        """Return by what factor the loss has stayed above the first one, if it left that in the first few steps."""
        if (factor := _FAILED_STARTS.get(self.steps)) is None or not self.first > 0:
            return None
        losses = [metrics.loss for metrics in self.recent if metrics.loss is not None]
        lasting = self.times_first(min(losses[-_STEPS_OF_FAILED_START:]))
        return lasting if min(lasting, self.times_first(max(losses[:_FIRST_STEPS]))) > factor else None

    def unprovoked_jump(self, onset: int, rise: float) -> int | None:
        """Return the step that made most of this rise at once, after ordinary gradients and a steady learning rate."""
        rows = list(self.recent)
        rises = [(row.loss or 0.0) - self.best for row in rows]
        at = next((i for i, row in enumerate(rows) if row.step >= onset and rises[i] > rise / 2), 0)
        if at < _STEPS_BEFORE_JUMP:
            return None
        before = slice(at - _STEPS_BEFORE_JUMP, at)
        rates = [row.lr or 0.0 for row in rows[before]]
        is_at_once = max(rises[before]) < rises[at] / 3 and median(rises[at : at + 5]) < 2 * rises[at]
        is_provoked = max(rates) > 1.3 * rates[0] or (rows[at - 1].grad_norm or 0.0) > 3 * self.grad_norm
        return rows[at].step if is_at_once and not is_provoked else None

    def add(self, metrics: StepMetrics, detector: Detector) -> None:
        """Take a step that was applied, and that the detector has seen."""
        self.recent.append(metrics)
        if (loss := metrics.loss) is None or not math.isfinite(loss):
            return
        if not self.steps:
            self.first = self.untrained = self.level = loss
        self.steps += 1
        self.is_starting = self.steps <= max(_FAILED_STARTS)
        rise = loss - self.level
        self.level += max(2 / (self.steps + 1), 0.1) * (self.margin if rise > self.margin > 0 else rise)
        self.follow(detector)
        if (metrics.lr or 0.0) > self.peak_lr:
            self.peak_lr, self.peak_step = metrics.lr or 0.0, self.steps
        if self.steps - self.peak_step <= _STEPS_AFTER_PEAK:
            self.level_at_peak = max(self.level_at_peak, self.level)
        if self.level <= self.best:
            # This step's loss is older than its update, and says nothing of a rate that has just been raised.
            self.best_lr = self.recent[-min(len(self.recent), 2)].lr or 0.0
            self.proven_lr = max(self.proven_lr, self.best_lr)

    def start_again(self, loss: float) -> None:
        """Leave huge first losses behind, as the detector has at this one."""
        self.level = loss
        if is_huge(self.untrained, loss):
            self.untrained = loss

    def follow(self, detector: Detector) -> None:
        baseline = detector.baseline
        self.best, self.noise, self.grad_norm = baseline.loss, baseline.noise, baseline.grad_norm
        self.margin = baseline.jump_threshold()
        if not self.is_starting:
            return
        if not baseline.rows:
            self.margin = min(self.margin, 4 * self.first_size)
        if self.best - self.first > 4 * self.first_size:  # the baseline is of a failed start
            self.best, self.noise, self.margin = self.first, 0.0, self.first_size
