"""The private API with which the calls of a training step are intercepted."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surefoot._compat.probing import Feature

#: An attribute that can be replaced: its owner and its name.
Target = tuple[Any, str]


def set_mode(mode: TorchFunctionMode, *, on: bool) -> None:
    """Take a mode off this thread's stack, or put it below the others, which each pop the top when they end."""
    depth = torch._C._len_torch_function_stack()
    if not depth:
        if on:
            torch._C._push_on_torch_function_stack(mode)
        return
    others = [other for _ in range(depth) if (other := torch._C._pop_torch_function_stack()) is not mode]
    if on:
        others.insert(len(others) - any(map(_is_default_device, others[-1:])), mode)
    for each in reversed(others):
        torch._C._push_on_torch_function_stack(each)


def _is_default_device(mode: TorchFunctionMode) -> bool:
    """The mode of `set_default_device` insists on the very bottom. That of `with torch.device(...)` pops the top."""
    return type(mode).__name__ == "DeviceContext" and hasattr(mode, "old_device")


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hide operations from dispatch modes, such as selective checkpointing's, which counts them."""
    return (
        torch.utils._python_dispatch._disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    )


def version(tensor: Tensor) -> int:
    """Return the count of in-place writes to a tensor and its views. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def shares_memory(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have one storage."""
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def is_transforming() -> bool:
    """Return whether tensors are stand-ins: under `vmap`, a tracer, `export` or a fake mode."""
    if torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return True
    if torch._C._len_torch_dispatch_stack():
        keys = torch._C._TorchDispatchModeKey
        return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))
    return False


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def function_apply() -> tuple[Target, Any]:
    """Return the `apply` that custom autograd Functions go through, and the descriptor of the native one."""
    function, native = torch.autograd.Function, vars(torch._C._FunctionBase)["apply"]
    # Until 2.14, `Function.apply` was Python code that called its base's, which also caught `alias = Mine.apply`.
    owner = function if vars(function)["apply"] is native else torch.autograd.function._SingleLevelFunction
    return (owner, "apply"), native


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


def transforms() -> list[Target]:
    """Return the functions that run a function under `vmap` or `torch.func.grad`."""
    return [(torch._functorch.apis, "vmap_impl"), (torch._functorch.eager_transforms, "grad_and_value_impl")]


def loader_fetch() -> Target:
    """Return the method with which every DataLoader fetches a batch."""
    return torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"


def cross_entropy_kernel() -> Target:
    """Return where `F.binary_cross_entropy` looks up its kernel at each call."""
    return torch._C._nn, "binary_cross_entropy"


def sample_check() -> Target:
    """Return the method with which a distribution checks the argument of `log_prob`."""
    return torch.distributions.Distribution, "_validate_sample"


def script_as(wrapper: Callable[..., Any], operator: str) -> None:
    """Have TorchScript compile a wrapper as the operator that it wraps."""
    torch.jit._builtins._register_builtin(wrapper, operator)


def forget_script(wrapper: Callable[..., Any]) -> None:
    """Undo `script_as`, since the table goes by ids, which are used again."""
    torch.jit._builtins._get_builtin_table().pop(id(wrapper), None)


def compiler_switch() -> Target:
    """Return the function with which a compiled function turns dynamo on, and later back to what it was."""
    return sys.modules["torch._dynamo.eval_frame"], "_maybe_set_eval_frame"


def compiled_call(frame: FrameType) -> tuple[Any, Any, Any] | None:
    """Return the function and arguments of the frame that has turned dynamo on, if that is a compiled function's."""
    variables = frame.f_locals
    if "fn" not in variables or variables.get("callback") is None:  # `compiler.disable` turns it on again at its end
        return None
    return variables["fn"], variables["args"], variables["kwargs"]


def compiled_result(frame: FrameType) -> Any:
    """Return what that frame is about to return. Older versions keep it in no variable, which gives None."""
    return frame.f_locals.get("result")


def plain_module_call() -> Target:
    """Return the `Module.__call__` that dynamo trusts to do nothing but call `forward` and the hooks."""
    return sys.modules["torch._dynamo.variables.nn_module"], "unpatched_nn_module_call"


def never_compile(function: Callable[..., Any]) -> None:
    """Keep dynamo from compiling a function's own frames. It can still inline them, and compile what they call."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` was given."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def _show_dynamo_the_originals() -> None:
    """Dynamo lists torch's functions by name on first use, and would break its graph at one that it then missed."""
    from torch._dynamo import trace_rules
    from torch._dynamo.variables import TorchInGraphFunctionVariable

    TorchInGraphFunctionVariable._get_handlers()
    trace_rules._allowed_callable_ids.add(id(torch.multinomial))  # its other list is made again for each process group


def _probe() -> None:
    _show_dynamo_the_originals()
    set_mode(TorchFunctionMode(), on=False)
    tensor = torch.empty(0)
    _ = version(tensor), shares_memory(tensor, tensor), is_transforming(), in_backward(), without_dispatch_modes()
    _ = torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack, torch._C._get_dispatch_mode
    _ = torch.jit._builtins._register_builtin, torch._dynamo.OptimizedModule, torch._dynamo.eval_frame.skip_code
    in_custom_forward()
    forget_script(_probe)
    checks = cross_entropy_kernel(), sample_check()
    for target in (function_apply()[0], *transforms(), loader_fetch(), *checks, compiler_switch(), plain_module_call()):
        getattr(*target)


INTERCEPTION = Feature(_probe, without="Steps are not recorded, so faults are found but not explained.")
