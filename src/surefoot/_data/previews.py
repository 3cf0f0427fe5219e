"""Describes a dataset row in one short line: its file name, its id or text columns, or its decoded tokens."""

import os
import re
from bisect import bisect_right
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, default_collate

from surefoot._compat.dataloader import LoaderParts
from surefoot._data.collation import full_name
from surefoot._data.rereading import private_copy
from surefoot._failures import ignoring_failures

_MAX_FIELDS, _MAX_CHARACTERS, _MAX_TOKENS = 3, 80, 64
_ID = re.compile(r"(^|[_.])(id|idx|index|uid|key)$", re.IGNORECASE)


def through_subsets(dataset: Any, index: int) -> int:
    """Return the index that a Subset, or several nested ones, pass to the dataset underneath."""
    return through_subsets(dataset.dataset, int(dataset.indices[index])) if type(dataset) is Subset else index


def _underneath(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the dataset and index that Subset and ConcatDataset pass an index on to."""
    if type(dataset) is Subset:
        return _underneath(dataset.dataset, int(dataset.indices[index]))
    if type(dataset) is ConcatDataset and index >= 0:
        part = bisect_right(dataset.cumulative_sizes, index)
        return _underneath(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset, index


def dataset_fields(parts: LoaderParts, index: int, *, may_reread: bool) -> dict[str, Any]:
    """Return what the dataset holds for a row. One that cannot be read safely gives nothing."""
    dataset, index = _underneath(parts.dataset, index)
    with ignoring_failures():
        if type(dataset) in (list, tuple):
            return _fields(dataset[index])
        if full_name(dataset) == "datasets.arrow_dataset.Dataset":  # as stored: no transform, no image decoded
            return _fields(dataset.with_format("arrow")[index].to_pylist()[0])
        if listed := _listed(dataset, index):
            return listed
        if may_reread and parts.collate_fn is not default_collate:  # which keeps every column in the batch
            with private_copy(parts._replace(dataset=dataset, collate_fn=default_collate)) as loader:
                return _fields(loader.dataset[index])
    return {}


def batch_fields(entries: Mapping[str, Any], position: int, size: int) -> dict[str, Any]:
    """Return what a batch of `size` rows holds for one of them."""
    fields: dict[str, Any] = {}
    for path, entry in entries.items() if position < size else ():
        field, _, item = path.rpartition(".")
        if isinstance(entry, str) and item == str(position) and f"{field}.{size - 1}" in entries:
            fields[field] = entry
        elif (
            isinstance(entry, (list, tuple, Tensor, np.ndarray))
            and getattr(entry, "ndim", 1) > 0
            and len(entry) == size
        ):
            fields[path] = entry[position]
    return fields


def describe(fields: Mapping[str, Any], tokenizer: Any) -> str | None:
    """Return the ids and strings among a row's fields, and its decoded tokens if it has no text."""
    ids = {name: int(value) for name, value in fields.items() if _ID.search(name) and _is_integer(value)}
    texts = {name: os.fspath(value) for name, value in fields.items() if isinstance(value, (str, os.PathLike))}
    if tokenizer is not None and "input_ids" in fields and not any(" " in text for text in texts.values()):
        with ignoring_failures():
            padding = getattr(tokenizer, "pad_token_id", None)
            tokens = [
                token for token in torch.as_tensor(fields["input_ids"]).tolist() if token >= 0 and token != padding
            ]
            texts = {"tokens": tokenizer.decode(tokens[:_MAX_TOKENS]), **texts}
    shown = list((ids | {name: _shorten(text) for name, text in texts.items()}).items())[:_MAX_FIELDS]
    return ", ".join(repr(value) if name.isdigit() else f"{name[:40]}={value!r}" for name, value in shown) or None


def _fields(row: Any) -> dict[str, Any]:
    pairs = row.items() if isinstance(row, Mapping) else enumerate(row if isinstance(row, (list, tuple)) else [row])
    # An image or audio column of a Hugging Face dataset is {"path": ..., "bytes": ...}.
    return {str(key): value.get("path") if isinstance(value, dict) else value for key, value in pairs}


def _listed(dataset: Any, index: int) -> dict[str, Any]:
    """Return the row's strings from the dataset's lists with an item for each row, as ImageFolder's `samples`."""
    found: dict[Any, str] = {}
    for name, items in vars(dataset).items():
        if (
            isinstance(items, (list, tuple, np.ndarray))
            and getattr(items, "ndim", 1) > 0
            and len(items) == len(dataset)
        ):
            for key, value in _fields(items[index]).items():
                if isinstance(value, (str, os.PathLike)) or (_ID.search(key) and _is_integer(value)):
                    value = str(value) if isinstance(value, str) else value  # NumPy's strings print their type
                    found.setdefault(value, f"{name}[{index}]" if key.isdigit() else key)
    return {name: value for value, name in found.items()}


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0 and not (value.is_floating_point() or value.is_complex())
    return isinstance(value, Integral)


def _shorten(text: str) -> str:
    """Keep the start of a text, and the end of a path."""
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:_MAX_CHARACTERS]}..." if " " in text else f"...{text[-_MAX_CHARACTERS:]}"
