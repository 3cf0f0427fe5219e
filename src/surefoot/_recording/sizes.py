"""Fits the sizes that a loop computed in Python, as in `view(len(x), -1)`, to a replay on fewer samples."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from surefoot._recording.calls import Call, name_of
from surefoot._recording.divisors import Divisor, divisors_on

_DIVIDES = re.compile(r"div_?|__i?(true)?div__")
_TAKES_SHAPE = re.compile(r"view|reshape|expand|broadcast_to|repeat|(new_)?(zeros|ones|empty|full)|rand|randn|randint")
_TAKES_COUNTS = re.compile(r"eye|arange|randperm|tri[ul]_indices|split|__[gs]etitem__")


@dataclass
class Resize:
    """A replay on `new` samples of a step that had `old`.

    A size that only happens to fit makes the replay raise, and `diagnose` then keeps the batch at its full size.
    """

    old: int
    new: int
    #: How many divisions each line has made.
    _divisions: Counter[object] = field(default_factory=Counter)

    def arguments(self, call: Call, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return a call's positional arguments, with the number of samples replaced."""
        name = name_of(call.function)
        if _DIVIDES.fullmatch(name) and call.stack:
            self._divisions[call.stack[-1]] += 1
            return self._division(args, divisors_on(*call.stack[-1]), self._divisions[call.stack[-1]] - 1)
        if _TAKES_COUNTS.fullmatch(name):
            return tuple(self._count(arg, is_index=name.endswith("item__")) for arg in args)
        if not _TAKES_SHAPE.fullmatch(name) or not args:
            return args
        if name in ("view", "reshape") and args[0].shape == call.args[0].shape:
            return args
        for i, arg in enumerate(args):
            if isinstance(arg, (tuple, list)):
                return *args[:i], self._shape(tuple(arg)), *args[i + 1 :]
        start = int(isinstance(args[0], Tensor))
        return *args[:start], *self._shape(args[start:])

    def _division(self, args: tuple[Any, ...], divisors: list[Divisor], number: int) -> tuple[Any, ...]:
        """Follow `loss.sum() / len(x)`, but not `loss / steps`, whatever the two numbers are."""
        if len(args) != 2 or type(args[1]) not in (int, float) or not divisors or args[1] % self.old:
            return args
        divisor = divisors[number % len(divisors)]
        follows = divisor is Divisor.MULTIPLE or (divisor is Divisor.SAMPLES and args[1] == self.old)
        return (args[0], self._scaled(args[1])) if follows else args

    def _count(self, arg: Any, *, is_index: bool) -> Any:
        if is_index and type(arg) is tuple:  # as in `x[range(len(y)), y]`
            return tuple(range(self.new) if type(each) is range and each == range(self.old) else each for each in arg)
        if isinstance(arg, slice):
            return slice(self._count(arg.start, is_index=False), self._count(arg.stop, is_index=False), arg.step)
        return self._scaled(arg) if type(arg) is int and not is_index and arg in (self.old, 2 * self.old) else arg

    def _shape(self, sizes: tuple[Any, ...]) -> tuple[Any, ...]:
        known = sizes[: sizes.index(-1)] if -1 in sizes else sizes
        if self.old in known:
            axis = known.index(self.old)
        elif known and type(known[0]) is int and known[0] % self.old == 0:
            axis = 0
        else:
            return sizes
        return *sizes[:axis], self._scaled(sizes[axis]), *sizes[axis + 1 :]

    def _scaled(self, size: int) -> int:
        return size // self.old * self.new
