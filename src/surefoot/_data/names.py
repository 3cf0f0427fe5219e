"""Gives each dataset a name by which a user knows it, and which is the same in each epoch and on each rank."""

import sys
import weakref
from collections.abc import Callable, Hashable, Mapping
from itertools import chain
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from surefoot._data.collation import full_name, is_arrow
from surefoot._data.columns import stored_row
from surefoot._distributed.ranks import has_several_ranks
from surefoot._records.text import counted

_SHARD = "accelerate.data_loader.IterableDatasetShard"
_MAX_DEPTH, _ITEMS_READ, _MAX_ATTRIBUTES = 3, 4, 32


class _Known(NamedTuple):
    name: str
    reference: Callable[[], Any]
    outline: Hashable


class DatasetNames:
    """Datasets that would have the same name are numbered, in the order in which they were first read."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        #: Datasets that a framework has names for.
        self._given = given
        self._made_from: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._known: dict[tuple[str, ...], list[_Known]] = {}

    def name(self, dataset: Any) -> str:
        """Return "train_set (ImageFolder, 50,000 rows)", or without a variable "ImageFolder (50,000 rows)"."""
        dataset = dataset.dataset if full_name(dataset) == _SHARD else dataset
        given, dataset = self._given_as(dataset) or (None, dataset)
        if known := next((each for each in chain(*self._known.values()) if each.reference() is dataset), None):
            return known.name
        words = tuple(filter(None, [given or _global_name(dataset), type(dataset).__name__, _size(dataset)]))
        namesakes = self._known.setdefault(words, [])
        # A dataset that is built again for each epoch is still the same one.
        outline = _outline(dataset, _MAX_DEPTH)
        is_rebuilt = [each.reference() is None and each.outline == outline for each in namesakes]
        place = [*is_rebuilt, True].index(True)
        name = words[0] + f" #{place + 1}" * bool(place) + f" ({', '.join(words[1:])})" * bool(words[1:])
        namesakes[place : place + 1] = [_Known(name, _reference(dataset), outline)]
        return name

    def with_all_columns(self, dataset: Any) -> Any:
        """Return the given dataset from which a trainer has made this one by removing columns, or else this one."""
        return (self._given_as(dataset) or ("", dataset))[1]

    def _given_as(self, dataset: Any) -> tuple[str, Any] | None:
        name = next((name for name, each in self._given.items() if each is dataset), None)
        if name is None and is_arrow(dataset):
            if dataset not in self._made_from:
                wholes = (name for name, each in self._given.items() if _has_rows_of(dataset, each))
                self._made_from[dataset] = next(wholes, None)
            name = self._made_from[dataset]
        return None if name is None else (name, self._given[name])


def _has_rows_of(dataset: Any, whole: Any) -> bool:
    if not (is_arrow(whole) and 0 < len(dataset) == len(whole)):
        return False
    rows = ((stored_row(dataset, index), stored_row(whole, index)) for index in _some(len(dataset)))
    return all(repr(value) == repr(other.get(name)) for row, other in rows for name, value in row.items())  # NaN too


def _global_name(dataset: Any) -> str | None:
    """Look only at the script's globals: reading a frame's locals would keep its tensors alive."""
    variables = [pair for pair in list(vars(sys.modules["__main__"]).items()) if not pair[0].startswith("_")]
    names = [name for name, value in variables if value is dataset]
    loaders = [(name, value) for name, value in variables if issubclass(type(value), DataLoader)]
    names += [f"{name}.dataset" for name, loader in loaders if vars(loader).get("dataset") is dataset]
    return next(iter(names), None)


def _size(dataset: Any) -> str | None:
    if isinstance(dataset, IterableDataset):  # each rank counts its own items
        return f"a stream on rank {dist.get_rank()}" if has_several_ranks() else "a stream"
    return counted(len(dataset), "row") if hasattr(dataset, "__len__") else None


def _reference(dataset: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(dataset)
    except TypeError:  # a list is known only by its contents
        return lambda: None


def _outline(value: Any, depth: int) -> Hashable:
    """Return a few of the values in a dataset, without running its code."""
    if isinstance(value, (str, int, float, range, PurePath)):
        return hash(str(value))
    if isinstance(value, np.ndarray):
        return value.shape, hash(str([value.flat[index] for index in _some(value.size)]))
    if type(value) is Tensor and value.is_cpu and not (value.is_sparse or value.is_nested):
        places = (np.unravel_index(index, value.shape) for index in _some(value.numel()))
        return value.shape, hash(str([value[place].item() for place in places]))
    if is_arrow(value):
        return len(value), _outline([value.data.table.slice(at, 1).to_pylist()[0] for at in _some(len(value.data))], 2)
    if not depth:
        return None
    if type(value) in (list, tuple):
        return len(value), *(_outline(value[index], depth - 1) for index in _some(len(value)))
    attributes = value if type(value) is dict else getattr(value, "__dict__", {})
    if len(attributes) > _MAX_ATTRIBUTES:
        return len(attributes)
    return tuple(_outline(each, depth - 1) for each in list(attributes.values()))


def _some(length: int) -> list[int]:
    """Return evenly spaced indices, from the first to the last."""
    return sorted({step * (length - 1) // (_ITEMS_READ - 1) for step in range(_ITEMS_READ)}) if length else []
