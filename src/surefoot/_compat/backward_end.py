"""Whether a backward pass is running, and a callback for its end, before DDP writes the averaged gradients back."""

import sys
import traceback
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from surefoot._compat.probing import Feature

BACKWARD_END = Feature(
    lambda: (torch.autograd.Variable._execution_engine.queue_callback, torch._C._current_graph_task_id),
    without="Under DDP, the rank on which a gradient went bad is known only from a replay.",
)


def at_end_of_backward(root: Tensor, callback: Callable[[], None]) -> RemovableHandle:
    """Call `callback` at the end of a backward pass from `root`. It is queued first, so it runs before DDP's."""
    return root.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(callback))


def in_backward_pass() -> bool:
    """Return whether autograd is running this code, on the training thread or on a device's own."""
    return BACKWARD_END.is_on and torch._C._current_graph_task_id() != -1


def is_recomputing() -> bool:
    """Return whether activation checkpointing, torch's or another library's, is running a forward pass again."""
    frames = traceback.walk_stack(sys._getframe()) if in_backward_pass() else ()
    return any("checkpoint" in frame.f_globals.get("__name__", "") for frame, _ in frames)
