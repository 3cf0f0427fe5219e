"""Learns what is normal for a run, and from that how large a rise of the loss must be to matter.

The measures are the loss's noise, its size, and its progress since the start. Each is a difference of
losses or a loss, so the verdicts do not depend on the loss's unit.
"""

import math
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

# The baseline starts from the median of so many losses.
_OPENING_ROWS = 5
_WINDOW_SHARE = 8  # averages cover an eighth of the run, because a young run changes fast
_LONGEST_WINDOW = 100
# A gradient norm of this many times the usual counts twice towards a spike, and moves a divergence's onset back.
_LARGE_GRADIENT = 5.0
# Progress of this many times the noise is a measure of its own, and a rise by this share of it has undone it.
_CLEAR_PROGRESS, _LOST_PROGRESS = 8.0, 0.7


@dataclass(slots=True)
class Baseline:
    """Running estimates over the rows that were judged normal. The fields are stored in checkpoints."""

    opening: list[float] = field(default_factory=list)
    rows: int = 0  # zero until the opening is complete
    start: float = 0.0  # the loss when watching began
    latest: float = 0.0
    level: float = 0.0  # a moving average of the loss
    loss: float = 0.0  # the best level, which follows a rise only at the pace of the whole run
    noise: float = 0.0  # the mean change from one row to the next
    max_benign_rise: float = 0.0  # the highest rise that came to nothing, slowly forgotten
    grad_norm: float = 0.0

    def open(self, loss: float) -> None:
        """Take one of the first losses. Their medians start the estimates, as any one may be wild."""
        self.opening.append(loss)
        if len(self.opening) == 1:
            self.start = self.level = self.loss = loss
        if len(self.opening) == _OPENING_ROWS:
            self.rows, self.latest = _OPENING_ROWS, loss
            self.start = self.level = self.loss = median(self.opening)
            self.noise = median(abs(after - before) for before, after in pairwise(self.opening))

    def learn(self, loss: float, grad_norm: float = 0.0) -> None:
        """Take a normal row. A gradient norm of zero stands for none."""
        self.rows = rows = self.rows + 1
        young = rows < _WINDOW_SHARE * _LONGEST_WINDOW
        weight = _WINDOW_SHARE / (rows + _WINDOW_SHARE) if young else 1 / _LONGEST_WINDOW
        self.level = level = self.level + weight * (loss - self.level)
        self.loss = level if level < self.loss else self.loss + (level - self.loss) / rows
        self.noise += weight / 2 * (abs(loss - self.latest) - self.noise)
        self.max_benign_rise -= weight / 10 * self.max_benign_rise
        self.latest = loss
        if grad_norm:
            usual = self.grad_norm or grad_norm
            self.grad_norm = usual + weight * (min(grad_norm, _LARGE_GRADIENT * usual) - usual)

    def is_large_gradient(self, grad_norm: float) -> bool:
        """Say whether a gradient norm is far above the usual one."""
        return grad_norm > _LARGE_GRADIENT * self.grad_norm > 0

    def high_threshold(self) -> float:
        """Return the rise above which a row is high."""
        return max(2 * self.noise, 0.04 * self._size(), 0.02 * self._progress(), 0.1 * self._excess_progress())

    def jump_threshold(self) -> float:
        """Return the rise that is more than noise and more than a hard batch."""
        if not self.rows:
            return 4 * abs(self.loss)
        return max(6 * self.noise, 0.25 * self._size(math.inf), 0.1 * (self.opening[0] - self.loss))

    def divergence_threshold(self, rise: float) -> float:
        """Return what a rise is measured in."""
        return max(4 * self.noise, self._size(rise), 0.5 * self._progress(), self.max_benign_rise)

    def spike_thresholds(self) -> tuple[float, float]:
        """Return the rise that makes a spike of a few rows, and the rise that makes one of a single row."""
        size = self._size()
        # Noise that rivals the loss comes from small batches. It has a long tail, which takes time to learn.
        tail = 1 + min(10 * self.noise / size, 2) + min(self.noise / size, 1) ** 2 * 2000 / self.rows
        unusual = max(6 * tail * self.noise, 0.4 * self._excess_progress(), self.max_benign_rise)
        notable = max(0.12 * size, 0.05 * self._progress())
        return max(notable, unusual), max(notable, 2 * unusual)

    def _progress(self) -> float:
        return self.start - self.loss

    def _size(self, rise: float = 0.0) -> float:
        """Return the loss's magnitude, unless its movement is so much smaller that it must be an offset.

        It may still hold a constant, so it is no excuse for a `rise` that undoes a clear progress.
        """
        size, progress = abs(self.loss), self.start - self.loss
        is_undone = rise > _LOST_PROGRESS * progress and progress > max(_CLEAR_PROGRESS * self.noise, size / 50)
        size = min(size, max(4 * progress, 200 * self.noise, size / 100)) or sys.float_info.min
        return min(size, progress) if is_undone else size

    def _excess_progress(self) -> float:
        """Return the progress that dwarfs the loss. Near zero, ten times the loss is still a small loss."""
        return self._progress() - 5 * max(self.loss, 0.0)
