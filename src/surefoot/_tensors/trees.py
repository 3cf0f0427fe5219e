"""Walking and rebuilding the nested containers that batches and states come in."""

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_LEAVES = (torch.Tensor, int, float, str, type(None), bytes, bytearray, range, memoryview)


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """Return a container's (key, child) pairs, or None for anything else."""
    if isinstance(node, _LEAVES):
        return None
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return list(zip(node._fields, node, strict=True))
    if isinstance(node, (list, tuple)):
        return list(enumerate(node))
    if isinstance(node, Mapping):
        return list(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(f.name, getattr(node, f.name)) for f in dataclasses.fields(node) if hasattr(node, f.name)]
    if isinstance(node, SimpleNamespace):
        return list(vars(node).items())
    if isinstance(node, Sequence):
        return list(enumerate(node))
    return None


def join(path: str, key: object) -> str:
    """Extend a dotted path."""
    return f"{path}.{key}" if path else str(key)


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and value of everything in the tree that is not a container."""
    pairs = children(tree)
    if pairs is None:
        yield path, tree
        return
    for key, child in pairs:
        yield from leaves(child, join(path, key))


def rebuild(node: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """Return a new container like `node` that holds the given children. Read-only ones become plain."""
    if type(node) in (list, tuple):
        return type(node)(child for _, child in pairs)
    if isinstance(node, tuple):
        values = [child for _, child in pairs]
        return node._make(values) if hasattr(node, "_make") else type(node)(values)
    if isinstance(node, (dict, list, deque, UserDict, UserList)):
        # These types copy their storage, and a copy keeps a subclass's own attributes.
        twin = copy.copy(node)
        for key, child in pairs:
            twin[key] = child
        return twin
    if isinstance(node, Mapping):
        return _rebuild_mapping(node, dict(pairs))
    if isinstance(node, Sequence):
        return [child for _, child in pairs]
    twin = copy.copy(node)
    for key, child in pairs:
        object.__setattr__(twin, key, child)  # also for frozen dataclasses
    return twin


def _rebuild_mapping(node: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    # A shallow copy of a mapping that wraps a dict would share that dict, so it is given its own.
    stores = [
        name
        for name, value in getattr(node, "__dict__", {}).items()
        if isinstance(value, dict) and value.keys() == items.keys()
    ]
    if not stores:
        return items
    twin = copy.copy(node)
    for name in stores:
        vars(twin)[name] = copy.copy(vars(node)[name])
    if isinstance(twin, MutableMapping):
        twin.update(items)
    else:
        vars(twin)[stores[0]].update(items)
    return twin


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return the tree in new containers, with `function` applied to each leaf."""
    pairs = children(tree)
    if pairs is None:
        return function(tree)
    return rebuild(tree, [(key, map_leaves(function, child)) for key, child in pairs])


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Return the tree in new containers, with `function` applied to each tensor."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def clone_tree(tree: Any) -> Any:
    """Return a copy whose containers, tensors and arrays can be edited freely. Tensors lose their history."""
    return map_leaves(_clone_leaf, tree)


def _clone_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
