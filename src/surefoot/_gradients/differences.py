"""Derivatives of the loss along a direction by finite differences, each with its own error bar.

The rounding noise in the loss is measured, since its type does not tell: any one operation may be narrower.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from surefoot._gradients.replica import Move, Replica
from surefoot._gradients.targets import Direction, Target

# An error bar is at least this many standard deviations of the noise.
NOISE_MARGIN = 5
_STEP_RATIO = 4.0
_MAX_STEP_CHANGES = 8
# Distances, in units of each tensor's scale, at which float64, float32 and 16-bit values begin to round
# differently. Noise is the same at two of them, whereas kinks and curvature grow a hundredfold or more.
_SPACINGS = (1e-12, 1e-6, 1e-4)
# Uneven, so that they cannot fall in step with the grid of representable numbers.
_OFFSETS = (1.0, 1.83, 3.14, 3.97, 5.21, 6.06, 7.13)


class Estimate(NamedTuple):
    """An analytical and a numerical derivative. `error` bounds the latter's, and `floor` is the part due to noise."""

    step: float
    analytical: float
    numerical: float
    error: float
    floor: float
    #: The second and fourth differences, over the step. At a kink they stay the same as the step changes.
    curve: float = 0.0
    bend: float = 0.0

    @property
    def gap(self) -> float:
        return self.analytical - self.numerical

    def shares_kink(self, other: "Estimate") -> bool:
        """Whether two estimates at different steps show a kink at the very point."""
        return abs(self.bend) > 4 * self.floor and abs(self.bend - other.bend) < 0.1 * abs(self.bend)


class Probe:
    """The loss along one direction of one target."""

    def __init__(self, replica: Replica, target: Target, direction: Direction, noise: float) -> None:
        self._replica, self._target, self._noise = replica, target, noise
        self._move = Move(target, direction, target.read(direction.start, direction.stop))
        self._analytical = target.slope(direction)
        self._rises: dict[float, float] = {}

    def central(self, step: float) -> Estimate:
        """Return the two-point difference, whose error bar holds only if it is seen to hit a known value."""
        up, down = self._rise(step), self._rise(-step)
        floor = self._floor(step)
        return Estimate(step, self._analytical, (up - down) / (2 * step), floor, floor, (up + down) / step)

    def fourth_order(self, step: float) -> Estimate:
        """Return the four-point difference. What a parabola leaves unexplained is its error bar."""
        up, down, far_up, far_down = (self._rise(k * step) for k in (1, -1, 2, -2))
        numerical = (8 * (up - down) - (far_up - far_down)) / (12 * step)
        skew = (far_up - far_down - 2 * (up - down)) / step
        bend = (far_up + far_down - 4 * (up + down)) / step
        floor = self._floor(step)
        error = max(floor, abs(skew) / 2, abs(bend) / 2) if math.isfinite(numerical) else math.inf
        return Estimate(step, self._analytical, numerical, error, floor, (up + down) / step, bend)

    def one_sided_gap(self, step: float) -> float:
        """Return the smaller of the two one-sided differences' distances from the analytical derivative."""
        return min(abs(self._rise(distance) / distance - self._analytical) for distance in (step, -step))

    def sharpest(self, step: float, *, wanted: float, expected: Sequence[float] = ()) -> Estimate:
        """Try shorter steps against kinks and curvature, then longer ones against noise, as far as needed.

        Where the gap turns out to be one of those `expected`, two forward passes are enough.
        """
        if expected and self._floor(step) <= wanted:
            quick = self.central(step)
            if any(abs(quick.gap - gap) <= quick.error for gap in expected):
                return quick
        first = best = last = self.fourth_order(step)
        for _ in range(_MAX_STEP_CHANGES):
            if _suffices(best, wanted) or self._floor(last.step / _STEP_RATIO) >= best.error:
                break
            longer, last = last, self.fourth_order(last.step / _STEP_RATIO)
            best = min(best, last, key=lambda estimate: estimate.error)
            if last.shares_kink(longer):
                return best
        last = first
        for _ in range(2 * _MAX_STEP_CHANGES):
            too_long = last.step * _STEP_RATIO > self._target.longest_step
            if _suffices(best, wanted) or too_long or last.error > 2 * best.error or math.isinf(last.error):
                break
            last = self.fourth_order(last.step * _STEP_RATIO)
            best = min(best, last, key=lambda estimate: estimate.error)
        return best

    def _floor(self, step: float) -> float:
        return NOISE_MARGIN * self._noise / step

    def _rise(self, distance: float) -> float:
        if distance not in self._rises:
            self._rises[distance] = self._replica.loss_at([self._move], distance) - self._replica.value
        return self._rises[distance]


def _suffices(estimate: Estimate, wanted: float) -> bool:
    return estimate.error <= wanted or estimate.error <= abs(estimate.gap) / 10_000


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
