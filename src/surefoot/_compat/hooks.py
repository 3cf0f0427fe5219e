"""The hooks that torch keeps in private tables, and the function that a thread was started with."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as module_file

_MODULE_TABLES = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_TENSOR_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def hooks_on(owner: nn.Module | Tensor) -> list[Callable[..., Any]]:
    """Return what runs with a module's passes, the hooks of all modules included, or with a tensor's gradient."""
    if isinstance(owner, Tensor):
        tables = [getattr(owner, name, None) for name in _TENSOR_TABLES]
    else:
        tables = [getattr(owner, f"_{name}", None) for name in _MODULE_TABLES]
        tables += [getattr(module_file, f"_global_{name}", None) for name in _MODULE_TABLES]
    return [hook for table in tables if table for hook in table.values()]


def target_of(thread: threading.Thread) -> object:
    """Return the function that a thread runs, or the class whose `run` does the work."""
    return getattr(thread, "_target", None) or type(thread)
