"""Reads the fields of one row, from its dataset or from its batch."""

import os
import re
from bisect import bisect_right
from collections.abc import Mapping
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from surefoot._data.collation import is_arrow
from surefoot._tensors.trees import children

# From the surest on.
_ID_NAMES = (
    re.compile(r"(^|\.)_?(id|uid|uuid|guid)$", re.IGNORECASE),
    re.compile(r"[_ -](id|uid|uuid|guid)$|(?-i:[a-z]I[dD])$", re.IGNORECASE),
    re.compile(r"(^|[_.])(idx|index|key)_*$", re.IGNORECASE),
)
# Many rows share each of these.
_SHARED = re.compile(
    r"(label|class|category|target|answer|input|token|user|speaker|lang|language|task|type|group|domain|source|dataset)"
    r"[_ -]?i",
    re.IGNORECASE,
)
_REORDERS = re.compile(r"indices|indexes|idxs|order|perm", re.IGNORECASE)
_MAX_ID_LENGTH = 200

_unformatted: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def id_among(fields: Mapping[str, Any]) -> tuple[str, int | str] | None:
    """Return the name and the value of the field that identifies a row."""
    for pattern in _ID_NAMES:
        for name, value in fields.items():
            if pattern.search(name) and not _SHARED.search(name) and (found := _as_id(value)) is not None:
                return name, found
    return None


def _as_id(value: Any) -> int | str | None:
    if isinstance(value, (Tensor, np.ndarray)) and tuple(value.shape) in ((), (1,)):
        value = value.item()
    if isinstance(value, str):
        return str(value) if 0 < len(value) <= _MAX_ID_LENGTH else None  # NumPy's strings print their type
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None


def through_subsets(dataset: Any, index: int) -> int:
    """Return the index that a Subset, or several nested ones, pass to the dataset underneath."""
    return through_subsets(dataset.dataset, int(dataset.indices[index])) if type(dataset) is Subset else index


def underneath(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the dataset and index that Subset and ConcatDataset pass an index on to."""
    if type(dataset) is Subset:
        return underneath(dataset.dataset, int(dataset.indices[index]))
    if type(dataset) is ConcatDataset and index >= 0:
        part = bisect_right(dataset.cumulative_sizes, index)
        return underneath(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset, index


def stored_row(table: Any, index: int) -> Any:
    """Return a row of a list, an array, a DataFrame or a Hugging Face dataset, with no transform or image decoded."""
    if is_arrow(table):
        return _as_stored(table)[index].to_pylist()[0]
    return {name: table[name].iloc[index] for name in table.columns} if _is_data_frame(table) else table[index]


def _as_stored(dataset: Any) -> Any:
    """Changing a dataset's format copies its description, which takes ten times as long as reading a row."""
    if dataset not in _unformatted:
        _unformatted[dataset] = dataset.with_format("arrow")
    return _unformatted[dataset]


def stored_fields(dataset: Any, index: int) -> dict[str, Any]:
    """Return what can be read of a row without running the dataset's code."""
    if type(dataset) in (list, tuple) or is_arrow(dataset):
        return fields_of(stored_row(dataset, index))
    tables = {name: each for name, each in vars(dataset).items() if _is_table(each) and len(each) == len(dataset)}
    if any(map(_REORDERS.search, tables)):  # then the index does not count in the other tables
        return {}
    found: dict[str, Any] = {}
    for name, table in tables.items():  # such as ImageFolder's `samples`
        row = stored_row(table, index)
        for key, value in fields_of(row).items():
            if key.isdigit():
                key = name[:-1] if value is row and re.search(r"(^|_)ids$", name) else f"{name}[{index}]"
            pair = (key, str(value)) if isinstance(value, (str, os.PathLike)) else id_among({key: value})
            if pair and pair[1] not in found.values():
                found.setdefault(*pair)
    return found


def fields_of(row: Any) -> dict[str, Any]:
    """Return a row's values by name or position, with the id of a dict inside it, such as a detection target."""
    fields: dict[str, Any] = {}
    for key, value in children(row) or [(0, row)]:
        if isinstance(value, Mapping) and (inner := id_among({str(name): each for name, each in value.items()})):
            fields.setdefault(*inner)
        # An image or audio column of a Hugging Face dataset is {"path": ..., "bytes": ...}.
        fields[str(key)] = value.get("path") if isinstance(value, Mapping) else value
    return fields


def batch_fields(entries: Mapping[str, Any], position: int, size: int) -> dict[str, Any]:
    """Return what a batch of `size` samples holds for one of them."""
    fields: dict[str, Any] = {}
    for path, entry in entries.items() if position < size else ():
        field, _, item = path.rpartition(".")
        if isinstance(entry, str):
            if item == str(position) and f"{field}.{size - 1}" in entries and f"{field}.{size}" not in entries:
                fields[field] = entry
        elif _is_table(entry) and len(entry) == size and not any(map(str.isdigit, field.split(".")[1:])):
            fields[path] = entry[position]
    return fields


def _is_table(value: Any) -> bool:
    if isinstance(value, (Tensor, np.ndarray)):
        return value.ndim > 0
    return isinstance(value, (list, tuple)) or is_arrow(value) or _is_data_frame(value)


def _is_data_frame(value: Any) -> bool:
    return type(value).__name__ == "DataFrame" and type(value).__module__.startswith("pandas")
