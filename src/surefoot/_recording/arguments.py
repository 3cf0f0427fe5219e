"""Finds and replaces the tensors in a call's arguments and results, whatever holds them."""

from collections.abc import Callable
from enum import Enum
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from surefoot._recording.calls import Value
from surefoot._tensors import trees
from surefoot._tensors.mapped import is_mapped

_ARRAYS = (Tensor, Value, np.ndarray)
_PLAIN = frozenset({int, float, bool, str, type(None), type(...), slice, torch.dtype, torch.device, torch.Size})
_CLOSED = (nn.Module, Optimizer, Dataset, DataLoader, type, ModuleType, MethodType, Enum)
# Enough for a graph's store of attributes or a cache's layers, and too little to wander through a whole program.
_OBJECT_DEPTH = 3
_SHORT = 16


def replace_arrays(node: Any, replace: Callable[[Any], Any], depth: int = _OBJECT_DEPTH) -> Any:
    """Return `node` with each tensor, array and `Value` replaced. What holds none is shared, unless a list or dict."""
    kind = type(node)
    if kind in _PLAIN:
        return node
    if isinstance(node, _ARRAYS):
        return replace(node)
    if kind is list and len(node) > _SHORT and trees.is_plain_list(node):
        return node.copy()
    if kind is tuple or kind is list or kind is dict:
        items = []
        for item in node.values() if kind is dict else node:  # most are tensors or plain, and need no recursion
            if type(item) not in _PLAIN:
                item = replace(item) if isinstance(item, _ARRAYS) else replace_arrays(item, replace, depth)
            items.append(item)
        return dict(zip(node, items, strict=True)) if kind is dict else kind(items)
    if kind is memoryview:
        return trees.copy_leaf(node) if is_mapped(node) else node
    if isinstance(node, _CLOSED) or not depth or hasattr(kind, "__del__"):  # a copy's finalizer would harm it
        return node
    found: list[Any] = []

    def note(array: Any) -> Any:
        found.append(array)
        return replace(array)

    if kind is FunctionType:
        return _with_cells(node, note, found)
    if isinstance(node, (tuple, list, dict)) or not (attributes := _attributes(node)):
        pairs = [(key, replace_arrays(child, note, depth)) for key, child in trees.children(node) or ()]
        return trees.rebuild(node, pairs) if found else node
    attributes = replace_arrays(attributes, note, depth - 1)
    if not found:
        return node
    twin = object.__new__(kind)  # `copy.copy` would run the class's own code on `Value`s
    for name, attribute in attributes.items():
        object.__setattr__(twin, name, attribute)
    return twin


def _with_cells(function: Any, replace: Callable[[Any], Any], found: list[Any]) -> Any:
    """Replace what a function closes over, as one that is given to `checkpoint` or `vmap` often does."""
    cells = tuple(CellType(replace_arrays(cell.cell_contents, replace, 0)) for cell in function.__closure__ or ())
    if not found:
        return function
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _attributes(node: Any) -> dict[str, Any]:
    slots = trees.slot_names(type(node))
    return {name: getattr(node, name) for name in slots if hasattr(node, name)} | getattr(node, "__dict__", {})


def results_in(result: Any) -> list[Any]:
    """Return the tensors in a call's result. Those deep in objects, such as a cache's, are seldom used and many."""
    return arrays_in(result, depth=1)


def arrays_in(node: Any, depth: int = _OBJECT_DEPTH) -> list[Any]:
    """Return the tensors, arrays and `Value`s in `node`, in a fixed order."""
    if isinstance(node, _ARRAYS):
        return [node]
    if type(node) in _PLAIN or (type(node) is list and trees.is_plain_list(node)):
        return []
    if isinstance(node, (tuple, list, dict)):
        items = node.values() if isinstance(node, dict) else node
        return [array for item in items for array in arrays_in(item, depth)]
    if not depth or isinstance(node, _CLOSED) or hasattr(type(node), "__del__"):
        return []
    return arrays_in(_attributes(node) or dict(trees.children(node) or ()), depth - 1)
