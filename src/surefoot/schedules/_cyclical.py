"""A schedule that rises and falls in triangles."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from surefoot.schedules._schedule import (
    Curve,
    Schedule,
    require_callable,
    require_count,
    require_finite,
    require_positive,
)


@dataclass(frozen=True)
class Cyclical(Schedule):
    """From `base` to `peak` in `up` updates and back in `down` (by default as many), over and over.

    The triangle's height is halved each cycle if `halve`, multiplied by `gamma ** step`, and multiplied by
    `scale(cycle)`, where cycles count from 1, or with `scale_by="step"` by `scale(step)`.
    """

    base: float
    _: KW_ONLY
    peak: float
    up: int
    down: int | None = None
    halve: bool = False
    gamma: float = 1.0
    scale: Curve | None = None
    scale_by: Literal["cycle", "step"] = "cycle"

    def __post_init__(self) -> None:
        require_finite(base=self.base, peak=self.peak)
        if self.peak < self.base:
            raise ValueError(f"peak ({self.peak}) must not be below base ({self.base}).")
        require_count("up", self.up)
        if self.down is not None:
            require_count("down", self.down)
        require_positive("gamma", self.gamma)
        if self.gamma > 1:
            raise ValueError(f"gamma must be at most 1, not {self.gamma}: the peaks would grow without end.")
        if self.scale is not None:
            require_callable("scale", self.scale)
        if self.scale_by not in ("cycle", "step"):
            raise ValueError(f"scale_by must be 'cycle' or 'step', not {self.scale_by!r}.")

    def _value(self, step: int) -> float:
        down = self.down or self.up
        finished, position = divmod(step, self.up + down)
        height = position / self.up if position < self.up else 1 - (position - self.up) / down
        height *= self.gamma**step * (0.5**finished if self.halve else 1)
        if self.scale is not None:
            height *= self.scale(finished + 1 if self.scale_by == "cycle" else step)
        return self.base + (self.peak - self.base) * height
