"""Learns what is normal for a run: its loss, its noise and its gradient norm."""

import math
import sys
from dataclasses import dataclass, field
from statistics import median

_OPENING_ROWS = 5
_LONGEST_WINDOW = 100
_BLIP_MEMORY = 1 - 1 / 2000


@dataclass(slots=True)
class Baseline:
    """Running estimates over the rows that were judged normal. The fields are stored in checkpoints."""

    opening: list[float] = field(default_factory=list)
    rows: int = 0
    start: float = 0.0  # the loss when watching began
    latest: float = 0.0
    level: float = 0.0  # a moving average of the loss
    loss: float = 0.0  # the best level, which follows a rise only at the pace of the whole run
    noise: float = 0.0  # the mean change from one row to the next
    blip: float = 0.0  # the highest rise that came to nothing, slowly forgotten
    grad_norm: float = 0.0

    def open(self, loss: float) -> None:
        """Take one of the first losses. Medians of these start the estimates, as one may be wild."""
        self.opening.append(loss)
        if len(self.opening) == _OPENING_ROWS:
            self.rows = _OPENING_ROWS
            self.start = self.level = self.loss = median(self.opening)
            self.noise = median(abs(a - b) for a, b in zip(self.opening, self.opening[1:], strict=False))
            self.latest = loss

    def learn(self, loss: float, grad_norm: float) -> None:
        """Take a normal row. The window grows with the run, because a young run changes fast."""
        self.rows = rows = self.rows + 1
        weight = 8 / (rows + 8) if rows < 8 * _LONGEST_WINDOW else 1 / _LONGEST_WINDOW
        self.level = level = self.level + weight * (loss - self.level)
        self.loss = level if level < self.loss else self.loss + (level - self.loss) / rows
        self.noise += weight / 2 * (abs(loss - self.latest) - self.noise)
        self.latest = loss
        self.blip *= _BLIP_MEMORY
        if grad_norm:
            usual = self.grad_norm or grad_norm
            self.grad_norm = usual + weight * (min(grad_norm, 3 * usual) - usual)

    def yardsticks(self) -> tuple[float, float]:
        """Return the size of the loss, and the part of its progress that dwarfs that size."""
        size, progress = abs(self.loss), self.start - self.loss
        size = min(size, max(4 * progress, 500 * self.noise, size / 100)) or sys.float_info.min
        return size, max(progress - 3 * max(self.loss, 0.0), 0.0)
