"""Walking, rebuilding and copying the nested containers that states come in, and the objects of a batch too."""

import copy
import dataclasses
import random
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from enum import Enum
from itertools import islice
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from surefoot._failures import failures

_LEAVES = (torch.Tensor, int, float, str, type(None), bytes, bytearray, range, memoryview)
_SCALARS = frozenset({int, float, bool, str, bytes})
_RNGS = (np.random.Generator, np.random.RandomState, random.Random)
# These may be passed along with a batch, but are not part of it.
_NOT_DATA = (torch.nn.Module, torch.optim.Optimizer, Dataset, DataLoader, type, ModuleType, FunctionType, MethodType)
# Deep enough for a cache of layers of tensors, and not for everything that an object refers to.
_MAX_OBJECT_DEPTH = 3
_LONG, _ITEMS_CHECKED = 16, 64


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
    try:
        twin = copy.copy(node)
    except failures():  # it wraps an open file, say
        return node
    for key, child in pairs if twin is not node else ():  # a singleton, such as a logger, is its own copy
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
    """Return the tree in new containers, with `function` applied to each tensor. Plain lists are not entered."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if is_plain_list(tree):
        return copy.copy(tree)
    pairs = children(tree)
    return tree if pairs is None else rebuild(tree, [(key, map_tensors(function, child)) for key, child in pairs])


def clone_tree(tree: Any) -> Any:
    """Return a copy of a state whose containers, tensors and arrays can be edited. Tensors lose their history."""
    return map_leaves(_clone_leaf, tree)


def _clone_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def holds_only_scalars(node: Any) -> bool:
    """Return whether a list or tuple holds only numbers and strings, at any depth.

    A long one is judged by evenly spaced items, so that the cost does not grow with its length.
    """
    if type(node) not in (list, tuple) or not node:
        return False
    kinds = set(map(type, items := node[:: len(node) // _ITEMS_CHECKED or 1]))
    if kinds <= _SCALARS:
        return True
    nested = (
        [item for item in items if type(item) not in _SCALARS and item] if kinds <= {list, tuple, *_SCALARS} else []
    )
    return bool(nested) and all(map(holds_only_scalars, nested if len(node) <= _LONG else (nested[0], nested[-1])))


def is_plain_list(node: Any) -> bool:
    """Return whether a list is treated as one array of numbers or strings. A short tuple or nesting has fields."""
    if type(node) not in (list, tuple):
        return False
    if len(node) > _LONG:
        return holds_only_scalars(node)
    return type(node) is list and bool(node) and set(map(type, node)) <= _SCALARS


def _is_vocabulary(node: Any) -> bool:
    is_long = type(node) is dict and len(node) > _ITEMS_CHECKED**2
    return is_long and set(map(type, islice(node.values(), _ITEMS_CHECKED))) <= _SCALARS


def slot_names(kind: type) -> list[str]:
    return [name for each in kind.__mro__ for name in vars(each).get("__slots__", ()) if name[:2] != "__"]


def _attributes(node: Any) -> list[tuple[str, Any]]:
    # A copy of an object with a finalizer would close or delete what the original still uses.
    if isinstance(node, (*_LEAVES, *_NOT_DATA, *_RNGS, Enum, np.ndarray)) or hasattr(type(node), "__del__"):
        return []
    return [
        *((name, getattr(node, name)) for name in slot_names(type(node)) if hasattr(node, name)),
        *getattr(node, "__dict__", {}).items(),
    ]


class Node(NamedTuple):
    """A batch, or an entry of one. `parts` is None for a leaf."""

    value: Any
    parts: dict[Any, "Node"] | None = None

    def leaves(self, path: str = "") -> Iterator[tuple[str, Any]]:
        """Yield the dotted path and value of each leaf."""
        if self.parts is None:
            yield path, self.value
        for key, part in (self.parts or {}).items():
            yield from part.leaves(join(path, key))

    def map(self, function: Callable[[str, Any], Any], path: str = "") -> Any:
        """Return the value in new containers and objects, with `function(path, leaf)` in place of each leaf."""
        if self.parts is None:
            return function(path, self.value)
        return rebuild(self.value, [(key, part.map(function, join(path, key))) for key, part in self.parts.items()])


def parse_batch(value: Any, *, every_object: bool = False, _parents: tuple[int, ...] = ()) -> Node:
    """Open a batch's containers, and those objects in it that hold tensors or arrays. A plain list is one leaf."""
    if isinstance(value, _LEAVES) or is_plain_list(value) or _is_vocabulary(value):
        return Node(value)
    pairs = children(value)
    if is_object := pairs is None:
        pairs = _attributes(value) if id(value) not in _parents and len(_parents) < _MAX_OBJECT_DEPTH else []
        _parents = (*_parents, id(value))
    node = Node(value, {key: parse_batch(v, every_object=every_object, _parents=_parents) for key, v in pairs or ()})
    if not is_object or (every_object and pairs and not callable(value)):
        return node
    return node if any(isinstance(leaf, (torch.Tensor, np.ndarray)) for _, leaf in node.leaves()) else Node(value)


def batch_tensors(batch: Any) -> list[torch.Tensor]:
    """Return the tensors in a batch."""
    return [leaf for _, leaf in parse_batch(batch).leaves() if isinstance(leaf, torch.Tensor)]


def copy_batch(batch: Any, copy_tensor: Callable[[str, torch.Tensor], Any] | None = None, path: str = "") -> Any:
    """Return a copy that a step may edit freely. Each tensor is cloned, or replaced by `copy_tensor(path, tensor)`."""

    def copy_entry(path: str, leaf: Any) -> Any:
        return copy_tensor(path, leaf) if copy_tensor and isinstance(leaf, torch.Tensor) else copy_leaf(leaf)

    # An object with no tensors yet, such as an empty cache, may be given some by the step.
    return parse_batch(batch, every_object=True).map(copy_entry, path)


def copy_leaf(leaf: Any) -> Any:
    """Copy a tensor, an array, a memoryview, a random number generator or a plain list. Return the rest as it is."""
    if isinstance(leaf, torch.Generator):
        return leaf.clone_state()
    if type(leaf) is memoryview:
        return np.array(leaf).data
    if type(leaf) is list:
        return list(map(copy_leaf, leaf)) if leaf and type(leaf[0]) is list else leaf.copy()
    return copy.deepcopy(leaf) if isinstance(leaf, _RNGS) else _clone_leaf(leaf)
