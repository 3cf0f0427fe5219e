"""Finds which of a batch's rows is at each position. A collate function may sort, drop, repeat, pack or mix them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate, default_convert

from surefoot._compat.dataloader import LoaderParts
from surefoot._data.rereading import private_copy, read_rows
from surefoot._failures import failures
from surefoot._state.rng import RNGState
from surefoot._tensors.trees import copy_batch, parse_batch

# By name, so that transformers is not imported. A subclass may do anything, and is not on the list.
_IN_ORDER = {
    f"transformers.data.data_collator.{name}"
    for name in (
        "default_data_collator",
        "torch_default_data_collator",
        "DefaultDataCollator",
        "DataCollatorForLanguageModeling",
        "DataCollatorForMultipleChoice",
        "DataCollatorForSeq2Seq",
        "DataCollatorForTokenClassification",
        "DataCollatorWithPadding",
    )
}
_COLUMN_FILTER = "transformers.trainer_utils.RemoveColumnsCollator"
_READS_IN_ORDER = "datasets.arrow_dataset.Dataset"

Entries = dict[str, Any]


def full_name(value: Any) -> str:
    """Return the dotted name of a function, or of an object's class."""
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def keeps_order(parts: LoaderParts) -> bool:
    """Return whether the loader is known to put its n-th row at position n, or to pass a lone item on as it is."""
    collate, dataset = parts.collate_fn, parts.dataset
    if full_name(collate) == _COLUMN_FILTER:
        collate = collate.data_collator  # type: ignore[attr-defined]
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if getattr(dataset, "__getitems__", None) and full_name(dataset) != _READS_IN_ORDER:
        return False
    return (
        collate is default_collate or full_name(collate) in _IN_ORDER if parts.batched else collate is default_convert
    )


def rows_by_position(parts: LoaderParts, indices: Sequence[int], delivered: Entries) -> list[set[int]] | None:
    """Return the indices that may be at each position of a delivered batch, by making the batch again.

    A position has several if their rows are equal. Returns None unless every position is one row alone.
    """
    with private_copy(parts) as loader:
        rows = read_rows(loader, indices)
        again = _collate(loader, rows)
        if not _same_entries(delivered, again):
            # Random augmentation. Then the order must be shown to hold for any values.
            is_random = not _same_entries(again, _collate(loader, read_rows(loader, indices)))
            is_whole = delivered.keys() <= again.keys()
            in_order = is_random and is_whole and _always_in_order(loader, rows) and _has_size(delivered, len(indices))
            return [{index} for index in indices] if in_order else None
        if isinstance(rows, list) and not hasattr(loader.dataset, "__getitems__") and loader.batched:
            alone = [_collate(loader, [row]) for row in rows]
        else:
            alone = [_collate(loader, read_rows(loader, [index])) for index in indices]
    positions = _rows_in(again, alone)
    return positions and [{indices[row] for row in found} for found in positions]


def _collate(loader: LoaderParts, rows: Any) -> Entries:
    """Return the batch's entries by path; none if the collate function rejects these rows."""
    try:
        return dict(parse_batch(loader.collate_fn(copy_batch(rows))).leaves())
    except failures():
        return {}


def _always_in_order(loader: LoaderParts, rows: Any) -> bool:
    if not (loader.batched and isinstance(rows, list)) or not keeps_order(loader._replace(collate_fn=default_collate)):
        return False
    before = RNGState.capture().to_tensors()
    alone = [_collate(loader, [row]) for row in rows]
    # A sort would change one of these two orders.
    for order in (range(len(rows)), range(len(rows))[::-1]):
        positions = _rows_in(_collate(loader, [rows[row] for row in order]), alone)
        if positions != [{row} for row in order]:
            return False
    return _same_entries(before, RNGState.capture().to_tensors())


def _has_size(entries: Entries, size: int) -> bool:
    """Return whether no row was dropped from a batch, as far as its shapes tell."""
    arrays = [entry for entry in entries.values() if isinstance(entry, Tensor)]
    return any(size in array.shape[:2] for array in arrays) or any(str(size - 1) in p.split(".") for p in entries)


def _rows_in(batch: Entries, alone: list[Entries]) -> list[set[int]] | None:
    """Return for each position of a batch the rows that, collated alone, agree with it in every tensor."""
    template = next(filter(None, alone), {})
    columns = {
        path: column
        for path, entry in template.items()
        if isinstance(entry, Tensor) and (column := _column(batch, path, [row[path] for row in alone if path in row]))
    }
    tensors = {path for path, entry in template.items() if isinstance(entry, Tensor) and entry.dim()}
    if not columns or not tensors <= columns.keys() or len(sizes := {len(c) for c in columns.values()}) > 1:
        return None
    positions = []
    for position in range(sizes.pop()):
        fitting = [
            row
            for row, entries in enumerate(alone)
            if all(path in entries and _is_padded(column[position], entries[path]) for path, column in columns.items())
        ]
        if not fitting:
            return None
        # A short row can look like the start of a longer one.
        length = {row: sum(alone[row][path].numel() for path in columns) for row in fitting}
        positions.append({row for row in fitting if length[row] == max(length.values())})
    return positions


def _column(batch: Entries, path: str, alone: list[Tensor]) -> list[Tensor]:
    """Split an entry into one tensor for each position, shaped like those of a row that is collated alone."""
    keys = path.split(".")
    for place in (place for place, key in enumerate(keys) if key == "0"):  # a list with an item for each row
        items: list[Tensor] = []
        while (name := ".".join([*keys[:place], str(len(items)), *keys[place + 1 :]])) in batch:
            items.append(batch[name])
        if len(items) > 1 and not _is_stacked(batch.get(path), alone):
            return items
    entry = batch.get(path)
    axes = [axis for axis in (0, 1) if all(tensor.shape[axis : axis + 1] == (1,) for tensor in alone)]
    return list(entry.split(1, axes[0])) if isinstance(entry, Tensor) and axes else []


def _is_stacked(entry: Any, alone: list[Tensor]) -> bool:
    """Return whether an entry is larger than any one row, and so is a field of a tuple and not an item of a list."""
    return isinstance(entry, Tensor) and all(entry.numel() > tensor.numel() for tensor in alone)


def _is_padded(part: Any, row: Tensor) -> bool:
    """Return whether `part` is the row, with one constant value before or after it."""
    if not isinstance(part, Tensor) or part.dim() != row.dim() or any(map(int.__lt__, part.shape, row.shape)):
        return False
    leading = tuple(slice(size) for size in row.shape)
    trailing = tuple(slice(whole - size, None) for whole, size in zip(part.shape, row.shape, strict=True))
    for place in (leading, trailing):
        if _same(part[place], row):
            is_padding = torch.ones_like(part, dtype=torch.bool)
            is_padding[place] = False
            padding = part[is_padding]
            if _same(padding, padding[:1].expand_as(padding)):
                return True
    return False


def _same_entries(first: Entries, second: Entries) -> bool:
    """Return whether each array of the first batch is in the second."""
    arrays = [path for path, entry in first.items() if isinstance(entry, (Tensor, np.ndarray))]
    return bool(arrays) and all(path in second and _same(first[path], second[path]) for path in arrays)


def _same(first: Any, second: Any) -> bool:
    first, second = torch.as_tensor(first), torch.as_tensor(second)
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
