"""The schedules that move one way: constant, geometric, stepped, linear, cosine and polynomial."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise

from surefoot.schedules._schedule import Schedule, require_count, require_finite, require_positive


@dataclass(frozen=True)
class Fixed(Schedule):
    """The same value at every step."""

    value: float

    def __post_init__(self) -> None:
        require_finite(value=self.value)

    def _value(self, step: int) -> float:
        return self.value


@dataclass(frozen=True)
class Factor(Schedule):
    """`base * factor ** step`, never below `floor`, and held after `steps` updates."""

    base: float
    _: KW_ONLY
    factor: float
    floor: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        require_finite(base=self.base)
        require_positive("factor", self.factor)
        if self.steps is not None:
            require_count("steps", self.steps)
        if self.floor is not None:
            require_finite(floor=self.floor)
            if self.floor > self.base:
                raise ValueError(f"floor ({self.floor}) must not be above base ({self.base}).")

    def _value(self, step: int) -> float:
        value = self.base * math.pow(self.factor, min(step, self.steps or step))
        return value if self.floor is None else max(value, self.floor)


@dataclass(frozen=True)
class MultiFactor(Schedule):
    """`base`, multiplied by `factor` after each milestone: one step later than torch's `MultiStepLR`."""

    base: float
    _: KW_ONLY
    factor: float
    milestones: Sequence[int]

    def __post_init__(self) -> None:
        require_finite(base=self.base)
        require_positive("factor", self.factor)
        # A copy, so that a later edit of the caller's list cannot change the schedule.
        object.__setattr__(self, "milestones", tuple(self.milestones))
        for milestone in self.milestones:
            require_count("Each milestone", milestone, least=0)
        if any(earlier >= later for earlier, later in pairwise(self.milestones)):
            raise ValueError(f"milestones must increase, but they are {list(self.milestones)}.")

    def _value(self, step: int) -> float:
        return self.base * math.pow(self.factor, bisect_left(self.milestones, step))


@dataclass(frozen=True)
class Linear(Schedule):
    """`base + slope * step`, held once it reaches `limit` or after `steps` updates."""

    base: float
    _: KW_ONLY
    slope: float
    limit: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        require_finite(base=self.base, slope=self.slope)
        if self.steps is not None:
            require_count("steps", self.steps)
        if self.limit is not None:
            require_finite(limit=self.limit)
            if self.limit != self.base and (self.limit - self.base) * self.slope <= 0:
                raise ValueError(f"A slope of {self.slope} from {self.base} never reaches limit {self.limit}.")

    def _value(self, step: int) -> float:
        value = self.base + self.slope * min(step, self.steps or step)
        if self.limit is None:
            return value
        return min(value, self.limit) if self.slope > 0 else max(value, self.limit)


@dataclass(frozen=True)
class Cosine(Schedule):
    """Half a cosine wave from `base` to `final` over `steps` updates, and `final` after that."""

    base: float
    _: KW_ONLY
    final: float = 0.0
    steps: int

    def __post_init__(self) -> None:
        require_finite(base=self.base, final=self.final)
        require_count("steps", self.steps)

    def _value(self, step: int) -> float:
        left = (1 + math.cos(math.pi * min(step / self.steps, 1))) / 2
        return self.base * left + self.final * (1 - left)  # exact at both ends


@dataclass(frozen=True)
class PolynomialDecay(Schedule):
    """From `base` to `final` over `steps` updates, as the share of steps left to the given power."""

    base: float
    _: KW_ONLY
    final: float = 0.0
    steps: int
    power: float = 2.0

    def __post_init__(self) -> None:
        require_finite(base=self.base, final=self.final)
        require_count("steps", self.steps)
        require_positive("power", self.power)

    def _value(self, step: int) -> float:
        left = (1 - min(step / self.steps, 1)) ** self.power
        return self.base * left + self.final * (1 - left)
