"""Fits the sizes that a loop computed in Python, as in `view(len(x), -1)`, to a replay on fewer samples."""

import re
from typing import Any, NamedTuple

from torch import Tensor

from surefoot._recording.calls import Call, name_of

_TAKES_SHAPE = re.compile(r"view|reshape|expand|broadcast_to|repeat|(new_)?(zeros|ones|empty|full)|rand|randn|randint")
_TAKES_COUNTS = re.compile(r"eye|arange|randperm|tri[ul]_indices|split|__[gs]etitem__")


class Resize(NamedTuple):
    """A replay on `new` samples of a step that had `old`.

    A size that only happens to fit makes the replay raise, and `diagnose` then keeps the batch at its full size.
    """

    old: int
    new: int

    def arguments(self, call: Call, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return a call's positional arguments, with the number of samples replaced."""
        name = name_of(call.function)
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

    def _count(self, arg: Any, *, is_index: bool) -> Any:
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
