"""The private API with which the calls of a training step are intercepted."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# `probe` finds out whether these are there.
mode_depth: Any = getattr(torch._C, "_len_torch_function_stack", None)
push_mode: Any = getattr(torch._C, "_push_on_torch_function_stack", None)
pop_mode: Any = getattr(torch._C, "_pop_torch_function_stack", None)


def set_mode(mode: TorchFunctionMode, *, on: bool) -> None:
    """Take a mode off this thread's stack, or put it below the others, which each pop the top when they end."""
    others = []
    for _ in range(mode_depth()):
        if (other := pop_mode()) is not mode:
            others.append(other)
    if on:
        others.insert(len(others) - any(map(_is_default_device, others[-1:])), mode)
    for each in reversed(others):
        push_mode(each)


def _is_default_device(mode: TorchFunctionMode) -> bool:
    """The mode of `set_default_device` insists on the very bottom. That of `with torch.device(...)` pops the top."""
    return type(mode).__name__ == "DeviceContext" and hasattr(mode, "old_device")


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hide operations from dispatch modes, such as selective checkpointing's, which counts them."""
    return torch.utils._python_dispatch._disable_current_modes()


def detached(tensor: Tensor, *, copy: bool) -> Tensor:
    """Return a tensor without its graph, unseen by dispatch modes."""
    if torch._C._len_torch_dispatch_stack():
        with without_dispatch_modes():
            return detached(tensor, copy=copy)
    if copy:
        return tensor.detach().clone() if tensor.requires_grad else tensor.clone()
    return tensor.detach()


def version(tensor: Tensor) -> int:
    """Return the count of in-place writes to a tensor and its views. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


#: The same, for a tensor that is known to be no inference tensor.
counted_version: Callable[[Tensor], int] = attrgetter("_version")
#: Whether two tensors have one storage.
shares_memory: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


def is_plain_forward() -> bool:
    """Return False in a backward pass or a graph capture, and under `vmap`, a tracer or a fake mode."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # `is_capturing`, without its call
        return False
    if torch._C._current_graph_task_id() != -1 or torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return False
    if torch._C._len_torch_dispatch_stack():
        keys = torch._C._TorchDispatchModeKey
        return all(torch._C._get_dispatch_mode(key) is None for key in (keys.FAKE, keys.PROXY))
    return True


def native_apply(owner: type) -> Any:
    """Return the descriptor of the native `apply`, if custom autograd Functions reach it through this class."""
    function, native = torch.autograd.Function, vars(torch._C._FunctionBase)["apply"]
    # Until 2.14, `Function.apply` was Python code that called its base's, which also caught `alias = Mine.apply`.
    is_python = isinstance(apply := vars(function)["apply"], classmethod) and "torch" in apply.__func__.__module__
    return native if is_python != (owner is function) else None


def is_torchs_module_call(function: object) -> bool:
    """Return whether nothing else has replaced `Module.__call__`. torch's own needs no globals and no closure."""
    return function is vars(nn.Module).get("_wrapped_call_impl")


def in_custom_forward() -> bool:
    """Return whether the `forward` of a custom autograd Function is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def custom_function_call(frame: FrameType | None) -> tuple[Any, tuple[Any, ...]] | None:
    """Return the `apply` and the arguments of the outermost `forward(ctx, ...)` that leads to a frame."""
    found = None
    while frame:
        if frame.f_code.co_name in ("forward", "decorate_fwd"):  # the second is `torch.amp.custom_fwd`
            names, rest, _, variables = inspect.getargvalues(frame)
            ctx, *args = (*map(variables.get, names), *variables.get(rest or "", ())) or (None,)
            if isinstance(ctx, torch.autograd.function.BackwardCFunction):
                found = ctx._forward_cls.apply, tuple(args)  # type: ignore[attr-defined]
        frame = frame.f_back
    return found


def script_as(wrapper: Callable[..., Any], operator: str) -> None:
    """Have TorchScript compile a wrapper as the operator that it wraps."""
    torch.jit._builtins._register_builtin(wrapper, operator)


def forget_script(wrapper: Callable[..., Any]) -> None:
    """Undo `script_as`, since the table goes by ids, which are used again."""
    torch.jit._builtins._get_builtin_table().pop(id(wrapper), None)


def probe() -> None:
    """Use the private API of this module, so that a change in it raises."""
    set_mode(TorchFunctionMode(), on=False)
    _ = version(torch.empty(0)), is_plain_forward(), in_custom_forward(), native_apply(object), without_dispatch_modes()
    _ = torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack, torch._C._get_dispatch_mode
    _ = torch.jit._builtins._register_builtin
    forget_script(probe)
