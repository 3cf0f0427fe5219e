"""Reading the autograd graph, and the Python frames through which it is built and run."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from surefoot._compat import dispatch
from surefoot._compat.probing import Feature

CHECKPOINT_FILE = torch.utils.checkpoint.__file__


def _probe() -> None:
    dispatch.probe()
    _ = engine_code(), torch._C._autograd._get_sequence_nr(), accumulating_leaf()
    _ = torch._C._functions.AccumulateGrad._sequence_nr, Tensor._post_accumulate_grad_hooks  # type: ignore[attr-defined, misc]


TRACING = Feature(_probe, without="Faults are found but cannot be diagnosed.")


def engine_code() -> CodeType:
    """Return the code of the frame below which a backward pass runs."""
    return inspect.unwrap(torch.autograd.graph._engine_run_backward).__code__


#: Returns how many graph nodes this thread has made. A node is made before its operation runs.
nodes_made: Any = getattr(torch._C._autograd, "_get_sequence_nr", None)


def running_node() -> Any:
    """Return the node whose derivative is being computed, or None outside a backward pass."""
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    """Return the count of nodes that had been made before this one's operation."""
    # An in-place write to a view is wrapped in a second node after it has run.
    return node._sequence_nr() - (node_name(node) == "CopySlices")


def node_name(node: Any) -> str:
    """Return a node's name, such as "SqrtBackward0"."""
    return node.name().rpartition("::")[2]


def accumulating_leaf() -> Tensor | None:
    """Return the tensor into whose `.grad` the running operation writes, if it does."""
    node = running_node()
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def _nodes_of(root: Tensor) -> set[Any]:
    seen: set[Any] = {None}
    pending = [root.grad_fn]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]  # type: ignore[union-attr]
    return seen - {None}


def leaves_of(root: Tensor) -> list[Tensor]:
    """Return the tensors to which a backward pass from `root` would give a gradient."""
    return [node.variable for node in _nodes_of(root) if hasattr(node, "variable")]


def has_nodes_outside(root: Tensor, numbers: range) -> bool:
    """Return whether a graph has nodes with other numbers. Each thread numbers its own."""
    return any(node._sequence_nr() not in numbers for node in _nodes_of(root) if not hasattr(node, "variable"))


@contextmanager
def gradient_set_aside(leaf: Tensor) -> Iterator[None]:
    """Give a leaf no gradient, and mute the hooks that would act on a new one, such as by updating it."""
    gradient, hooks = leaf.grad, leaf._post_accumulate_grad_hooks or {}
    muted = dict(hooks)
    leaf.grad = None
    hooks.clear()
    try:
        yield
    finally:
        leaf.grad = gradient
        hooks.update(muted)
