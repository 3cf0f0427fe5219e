"""Measures the rises that the detector has too few rows for: those in a log's first rows, and in its last."""

import sys
from itertools import dropwhile, pairwise, takewhile
from statistics import median
from typing import NamedTuple

from surefoot._detect import is_huge

_WINDOW = 100
_NOISE_MARGIN = 6
_KNOWN_ROWS = 3
_UNKNOWN_NOISE = 2  # how much larger a rise must be if too few rows come before it to show the noise


class Rise(NamedTuple):
    """The last `rows` losses are far above `level`, and the last of all by `height` times what counts as far."""

    rows: int
    level: float
    height: float


def final_rise(losses: list[float]) -> Rise:
    """Return the rise in which finite losses end.

    A loss is far above the best level if it has doubled, has lost half the progress, and is clear of the noise.
    """
    recent = losses[-_WINDOW:]
    level = min(median(recent[max(end - 3, 0) : end]) for end in range(1, len(recent) + 1))
    losses = list(dropwhile(lambda loss: is_huge(loss, level), losses))
    recent = losses[-_WINDOW:]
    far = max(abs(level), (losses[0] - level) / 2, sys.float_info.min)
    before = recent[: len(recent) - _rows_above(recent, level + far)]
    if ups := [after - loss for loss, after in pairwise(before) if after > loss]:
        far = max(far, _NOISE_MARGIN * median(ups))
    if len(before) < _KNOWN_ROWS:
        far *= _UNKNOWN_NOISE
    return Rise(_rows_above(recent, level + far), level, (recent[-1] - level) / far)


def _rows_above(losses: list[float], limit: float) -> int:
    return sum(1 for _ in takewhile(lambda loss: loss > limit, reversed(losses)))
