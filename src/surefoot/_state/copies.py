"""Copies of a tree of tensors that never alias it, and putting their values back."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from surefoot._compat.subclasses import map_inner_tensors
from surefoot._state.buffers import overwrite
from surefoot._tensors.layouts import local, plain_parts, stored_values
from surefoot._tensors.transfers import to_host
from surefoot._tensors.trees import children, leaves, map_leaves, rebuild


def copy_tree(tree: Any, device: torch.device | str | None) -> Any:
    """Copy this rank's part of every tensor to the device, or within its own."""
    if device != "cpu":
        return copy_tree_with(lambda tensor: tensor.to(device or tensor.device, copy=True), tree)
    copies = iter(to_host([tensor.clone() if tensor.is_cpu else tensor for tensor in copied_tensors(tree)]))
    return copy_tree_with(lambda _: next(copies), tree)


def copied_tensors(tree: Any) -> list[Tensor]:
    """Return what `copy_tree_with` would copy, in its order."""
    found: list[Tensor] = []
    copy_tree_with(lambda tensor: found.append(tensor) or tensor, tree)  # type: ignore[func-returns-value]
    return found


def copy_tree_with(copy_tensor: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Copy a tree. `copy_tensor` gets ordinary tensors alone, since a subclass's own `to` may not copy."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and not (is_lazy(leaf) or leaf.is_meta):  # an offloaded weight is meta
            return map_inner_tensors(lambda inner: copy_tensor(inner.detach()), local(leaf))
        return copy.copy(leaf) if isinstance(leaf, (np.ndarray, set)) else leaf

    return map_leaves(copy_leaf, tree)


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor)]


def copied_bytes(tree: Any) -> int:
    """Return the size of the tensors in a copy of the tree on this rank."""
    return sum(stored_values(part).nbytes for tensor in tensors_of(tree) for part in plain_parts(tensor))


def restored(saved: Any, live: Any, *, in_place: bool, like: Tensor | None = None) -> Any:
    """Return a copy of `saved` whose tensors are placed and sharded as those of `live` are, or else as `like` is.

    With `in_place` the live tensors themselves take the values, since a compiled step holds on to them.
    """
    if (pairs := children(saved)) is not None:
        now = dict(children(live) or ())
        return rebuild(saved, [(k, restored(child, now.get(k), in_place=in_place, like=like)) for k, child in pairs])
    if not isinstance(saved, Tensor):
        return copy_tree(saved, None)
    if isinstance(live, Tensor):
        if in_place and _form(live) == _form(saved):
            overwrite(live, saved)
            return live
        like = live
    if like is None or len(plain_parts(saved)) != 1 or saved.is_sparse or local(like).shape != saved.shape:
        return copy_tree(saved, None if like is None else like.device)
    tensor = torch.empty_like(like, dtype=saved.dtype)
    overwrite(tensor, saved)
    return tensor


def _form(tensor: Tensor) -> list[tuple[Any, ...]]:
    return [(part.shape, part.dtype, part.layout) for part in plain_parts(tensor)]
