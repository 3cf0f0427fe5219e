"""Runs a model's code in a wider floating-point type than it asks for."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from surefoot._compat.inexact_derivatives import why_inexact
from surefoot._tensors.trees import map_tensors

_NARROW = {torch.float16, torch.bfloat16, torch.float32, torch.complex64}
_CASTS = {
    torch.Tensor.half: torch.float16,
    torch.Tensor.bfloat16: torch.bfloat16,
    torch.Tensor.float: torch.float32,
    torch.Tensor.cfloat: torch.complex64,  # type: ignore[attr-defined]
}
_LEGACY_TYPES = {torch.FloatTensor: torch.float32, torch.HalfTensor: torch.float16}
# These read or reinterpret a tensor's own storage, so a converted copy would not do.
_LITERAL = {"__get__", "__set__", "data_ptr", "untyped_storage", "view", "register_hook", "retain_grad"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


def upcast_dtype(dtype: torch.dtype, upcast: torch.dtype | None) -> torch.dtype:
    """Return the type that stands for `dtype` when working in `upcast`; None means as the model is."""
    return torch.promote_types(dtype, upcast) if upcast and dtype in _NARROW else dtype


class UpcastMode(TorchFunctionMode):
    """Upcasts every cast, new tensor and operand, and uses `copies` for the tensors whose ids they have.

    A function mode acts above autograd, so the graph is recorded in the wide type too.
    """

    def __init__(self, upcast: torch.dtype | None, copies: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._upcast, self._copies = upcast, copies
        #: By a table's id, the row that a lookup took for padding, and so gave no gradient.
        self.padding: dict[int, int] = {}
        #: An explanation for each kind of call seen whose gradient is not its derivative.
        self.inexact: set[str] = set()
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Switch the mode on, with the default type to match."""
        default = torch.get_default_dtype()
        try:
            torch.set_default_dtype(upcast_dtype(default, self._upcast))
            with self:
                yield
        finally:
            torch.set_default_dtype(default)

    def rewind_generators(self) -> None:
        """Undo the draws from the generators that were passed by name, such as one that `loss_fn` holds."""
        while self._generators:
            generator, state = self._generators.pop()
            generator.set_state(state)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _LITERAL:
            return func(*map(self._copy_of, args), **kwargs)
        if reason := why_inexact(name, args, kwargs):
            self.inexact.add(reason)
        if (generator := kwargs.get("generator")) is not None:
            self._generators.append((generator, generator.get_state()))
        if func in _CASTS:
            func, args = torch.Tensor.to, (*args, _CASTS[func])
        elif func is torch.Tensor.type and len(args) == 2:
            args = (args[0], _LEGACY_TYPES.get(args[1], args[1]))
        elif func is F.embedding and kwargs.get("padding_idx") is not None:
            self.padding[id(self._copy_of(args[1]))] = kwargs["padding_idx"]
        kwargs = {key: value if key == "out" else self._upcast_value(value) for key, value in kwargs.items()}
        if args and (name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))):
            return func(self._copy_of(args[0]), *self._upcast_value(args[1:]), **kwargs)
        args = self._upcast_value(args)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if self._upcast is None or not re.search("double|float64", str(error), re.IGNORECASE):
                raise
        # One operation without a float64 kernel adds less noise than a whole model in float32.
        args, kwargs = map_tensors(lambda t: t.float() if t.dtype == torch.float64 else t, (args, kwargs))
        return self._upcast_value(func(*args, **kwargs))

    def _copy_of(self, value: Any) -> Any:
        return self._copies.get(id(value), value)

    def _upcast_value(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = self._copy_of(value)
            dtype = upcast_dtype(value.dtype, self._upcast)
            return value if dtype == value.dtype else value.to(dtype)
        if isinstance(value, torch.dtype):
            return upcast_dtype(value, self._upcast)
        return type(value)(map(self._upcast_value, value)) if type(value) in (list, tuple) else value


class _WithoutAutocast(TorchFunctionMode):
    """Turns autocast off around each call, since the code may turn it on for itself."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
                stack.callback(torch.set_autocast_enabled, device, True)
                torch.set_autocast_enabled(device, False)
            return func(*args, **(kwargs or {}))


@contextmanager
def in_float32() -> Iterator[None]:
    with _WithoutAutocast(), UpcastMode(torch.float32, {}):
        yield
