"""The recent gradient norms of one optimizer, and whether a step's is far enough out to do harm."""

import math
import statistics
from collections import deque
from collections.abc import Hashable

from surefoot._checks.trend import LossTrend
from surefoot._records import StepMetrics
from surefoot._step import Finding

_WINDOW_STEPS, _FIRST_STEPS = 128, 10
# A harmful gradient norm is this many times the largest in the window, and more while there are few to go by.
_FACTOR, _FEW_STEPS = 20.0, 30
# The loss must have risen too. Otherwise, as when a reward first arrives, the gradient must be further out still.
_LOSS_FACTOR, _FACTOR_WITHOUT_LOSS = 3.0, 50.0
# This many spikes among the latest steps are a new level.
_NEW_LEVEL_SPIKES, _NEW_LEVEL_STEPS = 8, 24
# Spikes of one size, to within this factor, are part of the data once this many different rows have caused them.
_SAME_SIZE, _DIFFERENT_ROWS = 10.0, 4


class SpikeWindow:
    """Compares each step of one optimizer with the largest of its recent steps.

    A maximum suits heavy tails, where a rule in standard deviations fires all the time. A loss that spikes under an
    ordinary gradient does no harm, and neither does a gradient that is no larger than those at the start of the run.
    """

    def __init__(self) -> None:
        self._first_norms: list[float] = []
        self._norms: deque[float] = deque(maxlen=_WINDOW_STEPS)
        self._spiked: deque[bool] = deque(maxlen=_NEW_LEVEL_STEPS)
        self._applied_norms: deque[float] = deque(maxlen=_WINDOW_STEPS)
        #: The rows and the gradient norm of each spike that was skipped, and the norm up to which none is any more.
        self._skipped: deque[tuple[Hashable, float]] = deque(maxlen=_WINDOW_STEPS)
        self._latest_spike = self._accepted_norm = 0.0

    def judge(self, metrics: StepMetrics, applied_norm: float | None, trend: LossTrend) -> Finding | None:
        """Return a finding for a harmful spike. Any other step becomes part of what is normal.

        `applied_norm` is that of the gradient which the optimizer gets, after any clipping.
        """
        norm, loss = metrics.grad_norm, abs(metrics.loss or 0.0)
        if not norm or not math.isfinite(loss) or math.isnan(norm):
            return None
        applied_norm = applied_norm or 0.0
        is_large = norm > self._accepted_norm and bool(self._norms) and norm > _FACTOR * self._norms[-1]
        has_loss_risen = is_large and loss > _LOSS_FACTOR * trend.highest_loss(max(self._norms))
        is_spike = is_large and self._is_far_out(norm, has_loss_risen) and sum(self._spiked) < _NEW_LEVEL_SPIKES
        self._spiked.append(is_spike)
        if is_spike:
            harm = f"the gradient norm spiked to {norm:.3g} from {statistics.median(self._norms):.3g}"
            if has_loss_risen and math.isfinite(trend.best):
                harm += f", and the loss to {metrics.loss:.3g} from {trend.best:.3g}"
            self._latest_spike = norm
            clipped = applied_norm < norm / 2 and applied_norm <= _FACTOR * max(self._applied_norms)
            return Finding(kind="spike", harm=harm, onset=metrics.step, clipped=clipped)
        self._norms.append(norm)
        self._applied_norms.append(applied_norm)
        if len(self._first_norms) < _FIRST_STEPS:
            self._first_norms.append(norm)
        return None

    def accepts(self, rows: Hashable) -> bool:
        """Note the rows behind the latest spike. Return whether such spikes are part of the data, like a rare class."""
        norm = self._latest_spike
        self._skipped.append((rows, norm))
        alike = {each: size for each, size in self._skipped if norm / _SAME_SIZE <= size <= norm * _SAME_SIZE}
        if len(alike) >= _DIFFERENT_ROWS:
            self._accepted_norm = _SAME_SIZE * max(alike.values())
        return len(alike) >= _DIFFERENT_ROWS

    def _is_far_out(self, norm: float, has_loss_risen: bool) -> bool:
        norms = self._norms
        if norm <= _FACTOR * (largest := max(norms)):
            return False
        # The heavier the tail has been, the further out the next ordinary step may be.
        factor = max(_FACTOR * (1 + _FEW_STEPS / len(norms)), largest / statistics.median(norms))
        if not has_loss_risen:
            factor *= _FACTOR_WITHOUT_LOSS
        return norm > factor * largest and norm > _LOSS_FACTOR * statistics.median(self._first_norms)

    def usual_norm(self) -> float:
        """Return the largest recent gradient norm that was no spike."""
        return max(self._norms, default=math.inf)
