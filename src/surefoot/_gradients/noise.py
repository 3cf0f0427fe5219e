"""Measures the rounding noise in the loss, since its type does not tell: any one operation may be narrower."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from surefoot._gradients.replica import Move, Replica
from surefoot._gradients.targets import Direction, Target

# Distances, in units of each tensor's scale, at which float64, float32 and 16-bit values begin to round
# differently. Noise is the same at two of them, whereas kinks and curvature grow a hundredfold or more.
_SPACINGS = (1e-12, 1e-6, 1e-4)
# Uneven, so that they cannot fall in step with the grid of representable numbers.
_OFFSETS = (1.0, 1.83, 3.14, 3.97, 5.21, 6.06, 7.13)


class Noise(NamedTuple):
    """The standard deviation of the loss's error, and whether the finest changes left the loss unmoved."""

    deviation: float
    flat: bool


def measure_noise(replica: Replica, targets: Sequence[Target], generator: torch.Generator) -> Noise:
    """Return the scatter of the loss about a parabola, along a line on which all the targets move."""
    line = [Move(t, _random_signs(t, generator), t.read(0, t.size), t.scale) for t in targets]
    resolution = max(torch.finfo(target.dtype).eps for target in targets)
    finest, *coarser = sorted({max(spacing, 4 * resolution) for spacing in _SPACINGS})
    scatter, flat = _scatter(replica, line, finest)
    deviation = max(scatter, torch.finfo(replica.loss_dtype).eps * abs(replica.value) / 2)
    if flat:  # a loss that has rounded to zero was usually computed from numbers near one
        deviation = max(deviation, torch.finfo(replica.loss_dtype).eps / 2)
    should_move = any(target.typical_gradient for target in targets)
    stuck = flat and should_move
    for spacing in coarser:
        finer, (scatter, repeats) = scatter, _scatter(replica, line, spacing)
        if math.isinf(scatter):
            break
        if stuck or scatter < 10 * finer:
            deviation = max(deviation, scatter)
        stuck = repeats and should_move
        if not stuck and scatter < 30 * deviation:
            break
    return Noise(deviation, flat)


def _scatter(replica: Replica, line: Sequence[Move], spacing: float) -> tuple[float, bool]:
    """Return the scatter, and whether two points had the very same loss."""
    losses = [replica.loss_at(line, offset * spacing) for offset in _OFFSETS]
    if not all(map(math.isfinite, losses)):
        return math.inf, False
    rises = np.array(losses) - losses[0]
    residuals = rises - np.polyval(np.polyfit(_OFFSETS, rises, 2), _OFFSETS)
    return math.hypot(*residuals) / math.sqrt(len(_OFFSETS) - 3), len(set(losses)) < len(losses)


def _random_signs(target: Target, generator: torch.Generator) -> Direction:
    """Return a random 1 or -1 for each entry, in a byte each."""
    bits = torch.randint(2, (target.size,), generator=generator, dtype=torch.int8, device="cpu")
    return Direction(0, bits.mul_(2).sub_(1).to(target.device))
