"""The options of a gradient check."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Real
from typing import Literal, get_args

MethodName = Literal["directions", "entries"]


@dataclass(eq=False, kw_only=True)
class CheckOptions:
    """The keyword options of `check_gradients`, checked."""

    method: MethodName = "directions"
    step_size: float | None = None
    only: str | Sequence[str] | None = None
    verbose: bool = False
    error_on_failure: bool = False

    def __post_init__(self) -> None:
        if self.method not in get_args(MethodName):
            raise ValueError(f'method must be "directions" or "entries", not {self.method!r}.')
        step = self.step_size
        if step is not None and (isinstance(step, bool) or not isinstance(step, Real)):
            raise TypeError(f"step_size must be a number or None, not {step!r}.")
        if step is not None and not 0 <= step < math.inf:
            raise ValueError(f"step_size must be positive and finite, or 0 or None to choose one, not {step}.")
        if self.only is not None:
            self.only = as_names("only", self.only)


def select(names: Sequence[str], only: Sequence[str] | None) -> list[str]:
    """Return the names to check. A pattern that matches none is refused, since it would pass unseen."""
    if not names:
        raise ValueError(
            "Nothing to check: every parameter and every tensor in the batch is empty or needs no gradient."
        )
    if only is None:
        return list(names)
    for pattern in only or [""]:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"only={pattern!r} matches no tensor that requires gradients. "
                f"Their names are like {', '.join(map(repr, names[:3]))}."
            )
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in only)]


def as_names(option: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """Return one string, or several, as a tuple."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{option} must be a string or a sequence of strings, not {value!r}.")
    return names
