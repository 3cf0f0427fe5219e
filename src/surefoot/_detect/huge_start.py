"""Notices that a run's first losses were huge, and so say nothing of its noise or its progress.

Only here does the loss's unit matter. By ratios alone, a fall from 1e12 to 1 is the same as one from 1 to 1e-12, after
which the loss may rise a thousandfold and still be an exact fit.
"""

from dataclasses import dataclass

_FACTOR = 100
_LOW_ROWS = 5  # fewer may be easy batches
_FALLING_FACTOR, _FALLING_ROWS = 10, 20  # a slower fall is the run's progress
_LONGEST_START = 500
# A model can fit its data this closely, but not from a loss of this size.
_EXACT_FIT, _BEYOND_ANY_FIT = 1e-3, 1e12


def is_huge(loss: float, level: float) -> bool:
    """Say whether a first loss is too large to be compared with a later level."""
    return loss > _FACTOR * max(abs(level), 1) and (abs(level) > _EXACT_FIT or loss > _BEYOND_ANY_FIT)


@dataclass(slots=True)
class HugeStart:
    """First losses of up to `peak`, which may turn out to be huge. The fields are stored in checkpoints."""

    peak: float
    rows: int = 0
    falling_rows: int = 0
    low_rows: int = 0  # in a row

    @classmethod
    def of(cls, opening: list[float]) -> "HugeStart | None":
        return cls(max(opening)) if is_huge(max(opening), 1) else None

    def is_left_behind(self, loss: float) -> bool:
        """Count a row, and say whether the loss has now fallen far below the first ones and stayed there."""
        self.rows += 1
        self.low_rows = self.low_rows + 1 if is_huge(self.peak, loss) else 0
        self.falling_rows += not self.low_rows and loss * _FALLING_FACTOR < self.peak
        return self.low_rows >= _LOW_ROWS

    @property
    def is_ordinary(self) -> bool:
        """Whether the time for such a fall has passed."""
        return self.falling_rows > _FALLING_ROWS or self.rows > _LONGEST_START
