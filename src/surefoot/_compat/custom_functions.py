"""Recognises the Python frames of custom autograd Functions.

Since torch 2.14 `Function.apply` is written in C and has no frame, so it is the frame of `forward` that is found.
"""

import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch.autograd import Function
from torch.autograd.function import FunctionCtx


def forward_code(function: type[Function]) -> CodeType | None:
    """Return the code that `apply` calls, which is a decorator's if `forward` has one."""
    return getattr(function.forward, "__code__", None)


def all_functions(base: type[Function] = Function) -> Iterator[type[Function]]:
    """Yield every custom Function that has been defined."""
    for function in base.__subclasses__():
        yield function
        yield from all_functions(function)


def applied_function(builtin: Any) -> type[Function] | None:
    """Return the Function whose `apply` this is, given what a profiler's "c_call" event carries."""
    owner = getattr(builtin, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, Function)
    return owner if is_function and builtin.__name__ == "apply" else None


def apply_arguments(forward: FrameType) -> tuple[Any, ...]:
    """Return what `apply` was given, from the frame of a `forward` that has just been called."""
    names, rest, _, values = inspect.getargvalues(forward)
    arguments = (*(values[name] for name in names[: forward.f_code.co_argcount]), *(values[rest] if rest else ()))
    if arguments and isinstance(arguments[0], FunctionCtx):
        return arguments[1 : 1 + len(arguments[0].needs_input_grad)]  # type: ignore[attr-defined]
    return arguments


def outside_functions(stack: list[FrameType]) -> list[FrameType]:
    """Return a stack, innermost first, without the frames that run inside a Function's `forward`."""
    # A decorator's code also runs for other functions, so it counts only around a `forward` itself.
    outer_codes = {getattr(inspect.unwrap(f.forward), "__code__", None): forward_code(f) for f in all_functions()}
    codes = [frame.f_code for frame in stack]
    for depth in reversed(range(len(codes))):
        if codes[depth] in outer_codes:
            outer = outer_codes[codes[depth]]
            return stack[(codes.index(outer, depth) if outer in codes[depth:] else depth) + 1 :]
    return stack
