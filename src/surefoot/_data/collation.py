"""Finds which of a batch's rows is at each position. A collate function may sort, drop, repeat, pack or mix them."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate, default_convert

from surefoot._compat.dataloader import LoaderParts
from surefoot._data.rereading import Rereader, read_rows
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
_ARROW = "datasets.arrow_dataset.Dataset"

Entries = dict[str, Any]
Columns = dict[str, Sequence[Tensor]]


def full_name(value: Any) -> str:
    """Return the dotted name of a function, or of an object's class."""
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def is_arrow(dataset: Any) -> bool:
    """Return whether it is a Hugging Face dataset, and no subclass of one."""
    return full_name(type(dataset)) == _ARROW


def keeps_order(parts: LoaderParts) -> bool:
    """Return whether the loader is known to put its n-th row at position n, or to pass a lone item on as it is."""
    collate, dataset = parts.collate_fn, parts.dataset
    if full_name(collate) == _COLUMN_FILTER:
        collate = collate.data_collator  # type: ignore[attr-defined]
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if getattr(dataset, "__getitems__", None) and not is_arrow(dataset):
        return False
    return (
        collate is default_collate or full_name(collate) in _IN_ORDER if parts.batched else collate is default_convert
    )


def rows_by_position(
    rereader: Rereader, parts: LoaderParts, indices: Sequence[int], delivered: Entries, wanted: Collection[int]
) -> list[set[int]] | None:
    """Return the indices that may be at each position of a delivered batch, by making the batch again.

    A position has several if their rows are equal, and none if it is no row alone. Only the `wanted` ones are sure
    to be looked at. Returns None if the batch cannot be made again, or has no position for each row.
    """
    in_order = [{index} for index in indices]
    with rereader.reading(parts) as loader:
        if rereader.was_in_order:  # then it is enough to find the wanted rows in their places
            some = {at: _collate(loader, read_rows(loader, [indices[at]])) for at in wanted if at < len(indices)}
            if _are_in_place(delivered, some, len(indices)):
                return in_order
        rows = read_rows(loader, indices)
        again = _collate(loader, rows)
        if not _same_entries(delivered, again):
            # Random augmentation. Then the order must be shown to hold for any values.
            is_random = not _same_entries(again, _collate(loader, read_rows(loader, indices)))
            if not (is_random and delivered.keys() <= again.keys()):
                rereader.forget()  # the dataset may have changed since it was copied
                return None
            is_proven = len(indices) == 1 or (_always_in_order(loader, rows) and _has_size(delivered, len(indices)))
            return in_order if is_proven else None
        if len(indices) == 1:
            return in_order
        if isinstance(rows, list) and not hasattr(loader.dataset, "__getitems__") and loader.batched:
            alone = [_collate(loader, [row]) for row in rows]
        else:
            alone = [_collate(loader, read_rows(loader, [index])) for index in indices]
    rereader.was_in_order = _are_in_place(again, dict(enumerate(alone)), len(indices))
    if rereader.was_in_order:
        return in_order
    if not (columns := _columns(again, alone)):
        return None
    found = (_rows_at(columns, at, alone) if at in wanted else () for at in range(_length(columns)))
    return [{indices[row] for row in rows} for rows in found]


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
    for step in (1, -1):
        if not _are_in_place(_collate(loader, rows[::step]), dict(enumerate(alone[::step])), len(rows)):
            return False
    return _same_entries(before, RNGState.capture().to_tensors())


def _has_size(entries: Entries, size: int) -> bool:
    """Return whether no row was dropped from a batch, as far as its shapes tell."""
    arrays = [entry for entry in entries.values() if isinstance(entry, Tensor)]
    return any(size in array.shape[:2] for array in arrays) or any(str(size - 1) in p.split(".") for p in entries)


def _are_in_place(batch: Entries, alone: dict[int, Entries], size: int) -> bool:
    """Return whether a batch has `size` positions, and at the given ones the rows that were collated alone."""
    columns = _columns(batch, list(alone.values()))
    return bool(columns) and _length(columns) == size and all(_fits(columns, at, row) for at, row in alone.items())


def _rows_at(columns: Columns, position: int, alone: list[Entries]) -> set[int]:
    fitting = [row for row, entries in enumerate(alone) if _fits(columns, position, entries)]
    # A short row can look like the start of a longer one.
    length = {row: sum(alone[row][path].numel() for path in columns) for row in fitting}
    return {row for row in fitting if length[row] == max(length.values())}


def _fits(columns: Columns, position: int, row: Entries) -> bool:
    """Return whether a row that was collated alone agrees with a position in every tensor."""
    # A batch of one position needs no padding, so what follows the row there is other rows.
    agrees = _is_padded if _length(columns) > 1 else _same
    return all(path in row and agrees(column[position], row[path]) for path, column in columns.items())


def _length(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _columns(batch: Entries, alone: list[Entries]) -> Columns:
    """Split every tensor of a batch by position. Return nothing if one cannot be split, or they differ in length."""
    template = next(filter(None, alone), {})
    tensors = {path: entry for path, entry in template.items() if isinstance(entry, Tensor)}
    split = {path: _column(batch, path, template, [row[path] for row in alone if path in row]) for path in tensors}
    columns = {path: column for path, column in split.items() if column}
    is_whole = all(path in columns for path, tensor in tensors.items() if tensor.dim())
    return columns if is_whole and len(set(map(len, columns.values()))) == 1 else {}


def _column(batch: Entries, path: str, template: Entries, alone: list[Tensor]) -> Sequence[Tensor]:
    """Split an entry into one tensor for each position, shaped like those of a row that is collated alone."""
    keys = path.split(".")
    for place in (place for place, key in enumerate(keys) if key == "0"):  # a list with an item for each row
        second = ".".join([*keys[:place], "1", ""])
        if any(f"{other}.".startswith(second) for other in template):  # a row alone has it too, so it has fields
            continue
        items: list[Tensor] = []
        while (name := ".".join([*keys[:place], str(len(items)), *keys[place + 1 :]])) in batch:
            items.append(batch[name])
        if len(items) > 1:
            return items
    entry = batch.get(path)
    axes = [axis for axis in (0, 1) if all(tensor.shape[axis : axis + 1] == (1,) for tensor in alone)]
    return entry.split(1, axes[0]) if isinstance(entry, Tensor) and axes else []


def _is_padded(part: Any, row: Tensor) -> bool:
    """Return whether `part` is the row, with one constant value before or after it."""
    if not isinstance(part, Tensor) or part.dim() != row.dim() or any(map(int.__lt__, part.shape, row.shape)):
        return False
    if part.shape == row.shape:
        return _same(part, row)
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
