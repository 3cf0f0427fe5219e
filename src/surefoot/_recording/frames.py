"""Notes where a call was made, and makes it again from frames that carry the same files, lines and names."""

import inspect
import site
import sys
import sysconfig
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

_PACKAGE = str(Path(__file__).parents[1])
_INSTALLED = (*site.getsitepackages(), sysconfig.get_path("stdlib"), "<frozen ")


class Stack(list[tuple[CodeType, int]]):
    """Code and line number, innermost first, as far out as the user's own code."""

    #: That of the running instruction in the user's code.
    offset = 0


@cache
def is_users(filename: str) -> bool:
    if filename.startswith(_PACKAGE):
        return "_cli" in Path(filename).parts  # the demo
    return not (filename.startswith(_INSTALLED) or "site-packages" in filename or "dist-packages" in filename)


def current_stack() -> Stack:
    """Return the frames that lead to the running call."""
    stack = Stack()
    frame: FrameType | None = sys._getframe(3)
    while frame:
        code = frame.f_code
        is_last = is_users(code.co_filename)
        if is_last or not code.co_filename.startswith(_PACKAGE):
            stack.append((code, frame.f_lineno or code.co_firstlineno))
        if is_last:
            stack.offset = frame.f_lasti
        frame = None if is_last else frame.f_back
    return stack


def method_owners(model: nn.Module) -> dict[int, nn.Module | None]:
    """Return, by the id of each method's code, the only module of the model that has that method."""
    owners: dict[int, nn.Module | None] = {}
    for module in model.modules():
        for kind in takewhile(lambda kind: kind is not nn.Module, type(module).__mro__):
            for method in vars(kind).values():
                if isinstance(method, FunctionType):
                    key = id(getattr(inspect.unwrap(method), "__code__", None))
                    owners[key] = None if key in owners else module
    return owners


def call_from(stack: Stack, function: Callable[[], Any], owners: dict[int, nn.Module | None]) -> Any:
    """Call a function so that tracebacks and diagnoses show it as called from `stack`, in the owners' methods."""
    for code, lineno in stack:
        caller = _caller(code.co_filename, lineno, code.co_name, getattr(code, "co_qualname", ""))
        function = partial(caller, owners.get(id(code)), function)
    return function()


@lru_cache(maxsize=4096)
def _caller(filename: str, lineno: int, name: str, qualname: str) -> Callable[..., Any]:
    code = (lambda self, function: function()).__code__
    names: dict[str, Any] = {"co_name": name, "co_qualname": qualname} if qualname else {"co_name": name}
    return FunctionType(code.replace(co_filename=filename, co_firstlineno=lineno, **names), {})
