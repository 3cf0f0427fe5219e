"""Keeping dynamo out of surefoot's own code, and seeing what it has been asked to compile."""

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from surefoot._patching import Installer, wrap

# Its getter is no alternative: in torch 2.6 each call takes a reference away from what it returns.
_set_callback = torch._C._dynamo.eval_frame.set_eval_frame


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do what `torch.compiler.disable` does, but pay for it only inside compiled code."""
    disabled = torch.compiler.disable(lambda *args, **kwargs: function(*args, **kwargs))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            if (callback := _set_callback(None)) is None:
                return function(*args, **kwargs)
            _set_callback(callback)
        return disabled(*args, **kwargs)

    never_compile(call)
    return call


def around_eagerly(handler: Callable[..., Any]) -> Installer:
    return lambda owner, name: wrap(owner, name, eagerly(handler))


def never_compile(function: Callable[..., Any]) -> None:
    """Keep dynamo from compiling a function's own frames. It can still inline them, and compile what they call."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


def compiled_call(frame: FrameType) -> tuple[Any, Any, Any] | None:
    """Return the function and arguments of the frame that has turned dynamo on, if that is a compiled function's."""
    variables = frame.f_locals
    if "fn" not in variables or variables.get("callback") is None:  # `compiler.disable` turns it on again at its end
        return None
    return variables["fn"], variables["args"], variables["kwargs"]


def compiled_result(frame: FrameType) -> Any:
    """Return what that frame is about to return. Older versions keep it in no variable, which gives None."""
    return frame.f_locals.get("result")


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` was given."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def show_dynamo_the_originals() -> None:
    """Dynamo lists torch's functions by name on first use, and would break its graph at one that it then missed."""
    from torch._dynamo import trace_rules
    from torch._dynamo.variables import TorchInGraphFunctionVariable

    TorchInGraphFunctionVariable._get_handlers()
    trace_rules._allowed_callable_ids.add(id(torch.multinomial))  # its other list is made again for each process group
