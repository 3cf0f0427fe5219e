"""A warm-up before any other schedule."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from surefoot.schedules._schedule import Curve, Schedule, require_callable, require_count, require_finite


@dataclass(frozen=True)
class WarmUp(Schedule):
    """For `steps` updates, a line from `begin` towards `main(0)`, or `begin` itself in the constant mode.

    After that the value is `main(step - steps)`, so `main`, which may be any callable, runs in full.
    """

    main: Curve
    _: KW_ONLY
    steps: int = 0
    begin: float = 0.0
    mode: Literal["linear", "constant"] = "linear"

    def __post_init__(self) -> None:
        require_callable("main", self.main)
        require_count("steps", self.steps, least=0)
        require_finite(begin=self.begin)
        if self.mode not in ("linear", "constant"):
            raise ValueError(f"mode must be 'linear' or 'constant', not {self.mode!r}.")

    def _value(self, step: int) -> float:
        if step >= self.steps:
            return self.main(step - self.steps)
        if self.mode == "constant":
            return self.begin
        return self.begin + (self.main(0) - self.begin) * step / self.steps
