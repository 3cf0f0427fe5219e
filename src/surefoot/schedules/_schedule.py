"""What all schedules share: the check of each value, and the checks of their arguments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Integral, Real

from surefoot._errors import TrainingDiverged

Curve = Callable[[int], float]


class Schedule(ABC):
    """A pure function of the number of updates made so far, counted from 0."""

    def __call__(self, step: int) -> float:
        """Return the value after `step` updates. Raise `TrainingDiverged` if it is NaN or infinite."""
        if step < 0:
            raise ValueError(f"step counts the updates made so far, so it cannot be {step}.")
        return finite_value(self._value, step, self)

    @abstractmethod
    def _value(self, step: int) -> float: ...


def finite_value(curve: Curve, step: int, source: object) -> float:
    """Return `curve(step)`, or raise `TrainingDiverged` naming the source if that is not finite."""
    try:
        value = float(curve(step))
    except OverflowError:  # Python raises where floating point gives infinity
        value = math.inf
    if not math.isfinite(value):
        raise TrainingDiverged(f"Training diverged: the schedule {source!r} gives {value} at step {step}.")
    return value


def require_finite(**numbers: object) -> None:
    """Refuse any argument that is not a finite number."""
    for name, number in numbers.items():
        if not isinstance(number, Real) or not math.isfinite(number):
            raise ValueError(f"{name} must be a finite number, not {number!r}.")


def require_positive(name: str, number: float) -> None:
    """Refuse an argument that is not a finite number above 0."""
    require_finite(**{name: number})
    if number <= 0:
        raise ValueError(f"{name} must be above 0, not {number!r}.")


def require_count(name: str, count: object, *, least: int = 1) -> None:
    """Refuse an argument that is not a whole number of updates."""
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {count!r}.")


def require_callable(name: str, curve: object) -> None:
    """Refuse an argument that cannot be called with a step."""
    if not callable(curve):
        raise TypeError(f"{name} must be callable, not {curve!r}. For a constant, use Fixed(value).")
