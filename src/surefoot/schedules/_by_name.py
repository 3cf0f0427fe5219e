"""A schedule that is looked up by the name of a parameter or its group."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from surefoot.schedules._curves import Fixed
from surefoot.schedules._schedule import Curve, finite_value


@dataclass(frozen=True)
class ByName:
    """A number or a schedule for each of some names, and `default` for the rest.

    `Scheduler` looks up each parameter group's `"name"`, or else the names of its parameters.
    """

    values: Mapping[str, Curve | float]
    _: KW_ONLY
    default: Curve | float

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", dict(self.values))
        for value in (self.default, *self.values.values()):
            as_curve(value)

    def __call__(self, step: int, name: str | None = None) -> float:
        """Return the value for the name after `step` updates."""
        chosen = self.default if name is None else self.values.get(name, self.default)
        return finite_value(as_curve(chosen), step, chosen)


def as_curve(value: Curve | float) -> Curve:
    """Return a schedule as it is, and a number as a `Fixed`."""
    return value if callable(value) else Fixed(value)
