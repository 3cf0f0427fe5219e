"""Adds the dataset rows to a diagnosis."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.utils.data import Subset

from surefoot._compat.dataloader import LOADER_INDICES, LOADER_PATCHES
from surefoot._data import previews
from surefoot._data.collation import rows_by_position
from surefoot._data.fetches import Fetch, FetchLog
from surefoot._data.matching import Slot, find_samples
from surefoot._failures import failures
from surefoot._records import Diagnosis, Row

logger = logging.getLogger("surefoot")

_MAX_PREVIEWS = 3


class RowTracker:
    """Notes what DataLoaders fetch from now on, with no change to them. Workers' earlier requests are not known."""

    def __init__(self) -> None:
        #: Anything with `decode(token_ids)`, to show a row's `input_ids` as text.
        self.tokenizer: Any = None
        # Trackers share one log, which stops when the last of them lets go of it.
        self._log: FetchLog | None = next(iter(LOADER_PATCHES.listeners() or [FetchLog()])) if LOADER_INDICES else None

    def close(self) -> None:
        self._log = None

    def add_rows(self, diagnosis: Diagnosis, inputs: Any, *, show: bool, may_reread: bool = True) -> Diagnosis:
        """Return the diagnosis with the rows behind its samples, as far as they can be proven. It never raises.

        `inputs` is what the samples are positions in. With `show`, a few of the rows are described. Without
        `may_reread`, neither the dataset's code nor the collate function runs again.
        """
        if self._log is None or not diagnosis.samples:
            return diagnosis
        try:
            with torch.no_grad():
                found = find_samples(diagnosis, diagnosis.samples, inputs, list(self._log))
                return self._with_rows(diagnosis, found, show, may_reread) if found else diagnosis
        except failures():
            logger.debug("The dataset rows could not be found.", exc_info=True)
            return diagnosis

    def _with_rows(self, diagnosis: Diagnosis, found: list[set[Slot]], show: bool, may_reread: bool) -> Diagnosis:
        indices_of = cache(partial(_indices_by_position, may_reread=may_reread))
        candidates = [_indices_at(slots, indices_of, diagnosis.batch_size) for slots in found]
        slots = [max(each, key=lambda slot: slot.fetch.number) for each in found]
        indices: list[int | None] = [None] * len(slots)
        if all(each is not None and len(each) == 1 for each in candidates):
            indices = [min(each) for each in candidates if each]
        elif len(fetches := {slot.fetch for each in found for slot in each}) > 1:
            return diagnosis
        elif not (fetch := fetches.pop()).source.streams:
            known = sorted(set(fetch.indices or ()))
            return replace(diagnosis, batch_number=fetch.number, batch_indices=known) if known else diagnosis
        else:
            diagnosis = replace(diagnosis, batch_number=fetch.number)
            if not (fetch.source.keeps_order and all(len(each) == 1 for each in found)):
                return diagnosis
        rows = [
            self._row(sample, slot, index, show and count < _MAX_PREVIEWS, may_reread)
            for count, (sample, slot, index) in enumerate(zip(diagnosis.samples or (), slots, indices, strict=True))
        ]
        known = sorted({index for index in indices if index is not None})
        return replace(diagnosis, dataset_indices=known or None, rows=tuple(rows))

    def _row(self, sample: int, slot: Slot, index: int | None, show: bool, may_reread: bool) -> Row:
        fetch, parts = slot.fetch, slot.fetch.source.parts
        row, fields = Row(sample=sample, index=index), {}
        if parts and index is None:
            # Workers take turns and a shard skips items, so then a count of the items would mislead.
            if parts.workers <= 1 and getattr(parts.dataset, "num_processes", 1) == 1:
                size, place = (parts.batch_size if parts.batched else 1), (slot.position if fetch.is_stacked else 0)
                row = replace(row, stream_position=size and fetch.number * size + place)
        elif parts and index is not None:
            if type(parts.dataset) is Subset:
                row = replace(row, base_index=previews.through_subsets(parts.dataset, index))
            fields = previews.dataset_fields(parts, index, may_reread=may_reread) if show else {}
        if show and fetch.source.batched:
            position = 0 if fetch.is_one_row else slot.position
            fields |= previews.batch_fields(fetch.kept | fetch.tensors(), position, len(fetch.keys))
        return replace(row, preview=previews.describe(fields, self.tokenizer))


def merge_rows(diagnosis: Diagnosis, others: Iterable[Diagnosis]) -> Diagnosis:
    """Return the diagnosis with the rows that other ranks or micro-batches failed on in the same step."""
    known = set(diagnosis.dataset_indices or ())
    added = {
        row.index: replace(row, sample=None)
        for other in others
        for row in other.rows
        if row.index is not None and row.index not in known
    }
    indices = sorted(known | added.keys()) or None
    return replace(diagnosis, dataset_indices=indices, rows=(*diagnosis.rows, *added.values()))


def _indices_at(slots: set[Slot], indices_of: Any, batch_size: int | None) -> set[int] | None:
    """Return the dataset indices that may be in the slots, or None if one of them is not known."""
    found: set[int] = set()
    for fetch, position in slots:
        if fetch.is_one_row and fetch.indices:
            found.update(fetch.indices)
        elif (positions := indices_of(fetch)) and position < len(positions) and (batch_size or 0) <= len(positions):
            found |= positions[position]
        else:
            return None
    return found


def _indices_by_position(fetch: Fetch, *, may_reread: bool) -> list[set[int]] | None:
    indices, parts = fetch.indices, fetch.source.parts
    if not indices:
        return None
    if fetch.is_stacked:
        return [{index} for index in indices]
    try:
        return rows_by_position(parts, indices, fetch.tensors()) if parts and may_reread else None
    except failures():
        logger.debug("The batch could not be made again.", exc_info=True)
        return None
