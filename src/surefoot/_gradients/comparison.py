"""Decides whether a backward pass and a finite difference agree, differ, or cannot be compared."""

import math
from enum import Enum
from typing import NamedTuple

import torch

from surefoot._gradients.differences import NOISE_MARGIN, Estimate, Noise, Probe
from surefoot._gradients.replica import Replica
from surefoot._gradients.targets import Direction, Target

# As shares of a typical entry of the gradient: the error bar at which to stop trying other steps, and the
# widest tolerance that can still count as a pass.
_AIM = 1e-3
_COARSEST = 0.1
# Constants written to seven digits are not a bug, so no smaller share of an entry counts as an error.
NEGLIGIBLE = 1e-5
# What counts as no gradient at all, where the loss does not move either.
_NOTHING = 1e-9


class Agreement(Enum):
    """The result of a comparison. An inconclusive one's value says why."""

    RIGHT = "right"
    WRONG = "wrong"
    KINK = "the loss has a kink here, so it is not differentiable"
    NOISY = "the rounding noise in the loss is too large for finite differences"
    ROUGH = "short steps are lost in the rounding noise, and long ones cross kinks or strong curvature"
    JUMPS = "the loss has jumps, as from rounding or a remainder, and only some step sizes match the gradient"
    UNDEFINED = "the loss is not finite at nearby values"


class Comparison(NamedTuple):
    agreement: Agreement
    estimate: Estimate
    tolerance: float


class Comparator:
    """Compares the derivatives of one target."""

    def __init__(self, replica: Replica, target: Target, noise: Noise, step_size: float | None) -> None:
        self.replica, self.target, self.noise = replica, target, noise
        sizes = sorted(filter(None, (other.typical_gradient for other in replica.targets)))
        self._usual = max(sizes[len(sizes) * 3 // 4] if sizes else 0.0, _NOTHING if noise.flat else 0.0)
        # A gradient that is zero but for rounding, like a bias's before BatchNorm, is measured by the others.
        rounding = min(max(1000 * noise.deviation / (abs(replica.value) or math.inf), 1e-12), 1e-4)
        self.vanishes = target.typical_gradient <= max(rounding * self._usual, _NOTHING if noise.flat else 0)
        self._typical = self._usual if self.vanishes else target.typical_gradient
        self.step = step_size or self._first_step()

    def probe(self, direction: Direction) -> Probe:
        return Probe(self.replica, self.target, direction, self.noise.deviation)

    def compare(self, direction: Direction) -> Comparison:
        """Compare the two derivatives along a direction."""
        probe, single = self.probe(direction), len(direction.weights) == 1
        if not math.isfinite(self.target.slope(direction)):
            return Comparison(Agreement.WRONG, probe.fourth_order(self.step), 0.0)
        # An entry that is far below the others is compared with its own size.
        own = abs(self.target.slope(direction)) if single and not self.vanishes else 0.0
        wanted = _AIM * min(self._typical, 10 * own or math.inf)
        if self.vanishes:  # however small the true slope is, it is looked for as closely as the noise allows
            wanted = min(wanted, NOISE_MARGIN * self.noise.deviation / self.step)
        best = probe.sharpest(self.step, wanted=wanted, expected=() if single else (0.0,))
        if math.isinf(best.error):
            return Comparison(Agreement.UNDEFINED, best, math.inf)
        # At a minimum every gradient is zero, and the scale is the slope one step away.
        nearby = 0.0 if self._typical else abs(best.curve) / math.sqrt(len(direction.weights))
        tolerance = max(2 * best.error, NEGLIGIBLE * max(own, nearby, self.target.typical_gradient / 100))
        if abs(best.gap) > max(tolerance, 4 * best.error):
            agreement = self._confirm(probe, best)
        elif abs(best.gap) <= tolerance and tolerance <= _COARSEST * max(self._typical_entry(), nearby, own):
            agreement = Agreement.RIGHT
        else:
            agreement = self._why_inconclusive(best)
        return Comparison(agreement, best, tolerance)

    def is_sharp(self, comparison: Comparison) -> bool:
        """Whether a comparison passed with as fine a tolerance as is aimed at, or nearly."""
        return comparison.agreement is Agreement.RIGHT and comparison.tolerance <= 4 * _AIM * self._typical

    def _first_step(self) -> float:
        """Return the shortest step that leaves the noise far below the gradient: short ones cross few kinks."""
        if not self.target.has_gradient:  # if it is truly unused, no step is too long
            return self.target.scale / 10
        if not self._typical:
            return 1e-6 * self.target.scale
        enough = math.inf if self.vanishes else NOISE_MARGIN * self.noise.deviation / (_AIM / 30 * self._typical)
        return min(max(enough, 1e-6 * self.target.scale), 3e-3 * self.target.scale)

    def _typical_entry(self) -> float:
        """Return the size of a typical entry: the tensor's, or the model's if the whole tensor is as large."""
        return max(self._typical, min(self._usual, self._typical * math.sqrt(self.target.size)))

    def _confirm(self, probe: Probe, best: Estimate) -> Agreement:
        """A true error is the same at another step. One that comes of noise or of a nearby kink is not."""
        gap = abs(best.gap)
        for factor in (0.43, 2.3):
            second = probe.fourth_order(best.step * factor)
            if best.shares_kink(second):
                return Agreement.KINK
            if second.error < gap / 2 and abs(second.gap - best.gap) < gap / 5:
                break
        else:
            return self._why_inconclusive(best)
        # Where values are rounded coarsely, all short steps agree on the slope between two jumps.
        if (long_step := self.target.scale / 30) > 10 * best.step:
            long = probe.fourth_order(long_step)
            if max(long.error, abs(long.gap)) < gap / 3:
                return Agreement.JUMPS
        return Agreement.JUMPS if self._matches_between_jumps(probe, best) else Agreement.WRONG

    def _matches_between_jumps(self, probe: Probe, best: Estimate) -> bool:
        """Jumps pass for noise, which calls for long steps. Try steps so short that only rounding is in the way."""
        gap, own = abs(best.gap), torch.finfo(self.target.dtype).eps
        # Any one operation may run in float32, and below its resolution a missing gradient would look right.
        resolution = max(torch.finfo(torch.float32).eps, torch.finfo(self.replica.loss_dtype).eps, own)
        rounding = min(self.noise.deviation, resolution * max(abs(self.replica.value), 1))
        step = max(3 * NOISE_MARGIN * rounding / gap, 100 * own * self.target.scale)
        if not best.analytical:
            step = max(step, 10 * resolution * self.target.scale)
        return step < best.step / 10 and probe.one_sided_gap(step) < gap / 3

    def _why_inconclusive(self, best: Estimate) -> Agreement:
        """A short step is the best only if the longer ones, which have less noise, crossed kinks."""
        noisy = best.error <= best.floor and 16 * best.step > self.target.longest_step
        return Agreement.NOISY if noisy else Agreement.ROUGH
