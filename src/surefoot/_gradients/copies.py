"""Copies of whatever a forward pass might edit: a module's attributes, a batch, a call's arguments."""

import copy
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch

from surefoot._tensors.trees import children, join, rebuild

# Deep enough for a cache of layers of tensors, and an end to objects that refer to each other.
_MAX_OBJECT_DEPTH = 3
_PLAIN = {list, tuple, dict, OrderedDict, defaultdict, deque}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def copy_attribute(value: Any, copy_tensor: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Copy a module's attribute, looking only into plain containers: other objects may be a whole trainer."""
    if type(value) in _PLAIN:
        if not value:
            return copy.copy(value)
        return rebuild(value, [(key, copy_attribute(child, copy_tensor)) for key, child in children(value) or ()])
    return copy_tensor(value) if isinstance(value, torch.Tensor) else _copy_leaf(value)


def copy_batch(value: Any, copy_tensor: Callable[[str, torch.Tensor], Any], path: str = "", depth: int = 0) -> Any:
    """Copy a batch, looking into containers and objects. `copy_tensor` is given each tensor's dotted path."""
    if isinstance(value, torch.Tensor):
        return copy_tensor(path, value)
    if (pairs := children(value)) is not None:
        return rebuild(value, [(k, copy_batch(v, copy_tensor, join(path, k), depth)) for k, v in pairs])
    if depth == _MAX_OBJECT_DEPTH or not _holds_data(value):
        return _copy_leaf(value)
    try:
        twin = copy.copy(value)
    except (TypeError, RuntimeError):  # an open file, say
        return value
    for name, child in list(vars(twin).items()):
        vars(twin)[name] = copy_batch(child, copy_tensor, join(path, name), depth + 1)
    return twin


def _holds_data(value: Any) -> bool:
    opaque = callable(value) or isinstance(value, (Enum, ModuleType, *_GENERATORS))
    return hasattr(value, "__dict__") and not opaque


def _copy_leaf(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.clone_state()
    return copy.deepcopy(value) if isinstance(value, (np.ndarray, *_GENERATORS)) else value
