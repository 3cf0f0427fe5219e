"""Finds the samples of a step's inputs in the batches that were fetched."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from surefoot._data.fetches import Fetch
from surefoot._data.tables import Table, Tables, fingerprints

_tables: WeakKeyDictionary[Fetch, Tables] = WeakKeyDictionary()


class Slot(NamedTuple):
    """A position in a fetched batch, if that is read as having `size` samples."""

    fetch: Fetch
    position: int
    size: int


class Part(NamedTuple):
    """An input that has all `size` samples, on its first or second axis, or that is a part of one `sample`."""

    path: str
    tensor: Tensor
    size: int
    sample: int | None = None

    @property
    def rows(self) -> Tensor:
        return self.tensor if self.sample is None else self.tensor[None]

    @property
    def is_time_first(self) -> bool:
        return self.sample is None and len(self.tensor) != self.size

    def rows_for(self, samples: Sequence[int]) -> dict[int, int]:
        """Return the row of each of the samples that it has."""
        if self.sample is None:
            return {sample: sample for sample in samples}
        return {self.sample: 0} if self.sample in samples else {}


#: For each sample of one input, the slots that hold it: several if their values are equal.
Trace = dict[int, set[Slot]]


def trace_parts(parts: Sequence[Part], samples: Sequence[int], fetches: Sequence[Fetch]) -> dict[str, Trace]:
    """Trace each input by the strongest proof: the same memory, an equal tensor, or equal rows."""
    traces = {part.path: _by_memory(part, samples, fetches) for part in parts}
    copies = [(part, fingerprints(part.rows, part.tensor.dtype)) for part in parts if not traces[part.path]]
    # A mask may be the same in every batch, so the most varied input goes first, and the others start where it led.
    copies.sort(key=lambda pair: (-len(set(pair[1])), -pair[0].tensor.numel()))
    for part, prints in copies:
        found = {slot.fetch for trace in traces.values() for slots in trace.values() for slot in slots}
        traces[part.path] = _by_value(part, prints, samples, found)
        is_varied = part is copies[0][0] or 2 * len(set(prints)) > len(prints)
        if is_varied and not traces[part.path]:
            traces[part.path] = _by_value(part, prints, samples, fetches)
    return traces


def _tables_of(fetch: Fetch) -> Tables:
    return _tables.get(fetch) or _tables.setdefault(fetch, Tables(fetch))


def _by_memory(part: Part, samples: Sequence[int], fetches: Sequence[Fetch]) -> Trace:
    address, rows, views = part.tensor.data_ptr(), part.rows, []
    for fetch in reversed(fetches):
        if paths := (tables := _tables_of(fetch)).paths_at(address):
            starts = ((table, _first_row(rows, table.rows)) for table in tables.read(fetch, paths))
            views += [(fetch, table, start) for table, start in starts if start is not None and table.may_hold(rows)]
            if views and fetch.is_stacked:  # stacking makes new memory, which no other batch has
                break
    return _aligned(part, samples, views)


def _by_value(part: Part, prints: list[int], samples: Sequence[int], among: Iterable[Fetch]) -> Trace:
    rows, wanted = part.rows.detach(), part.rows_for(samples)
    width, distinct = rows[0].numel(), set(prints)
    fetches = {fetch: _tables_of(fetch) for fetch in among}
    known = {fetch: tables.fingerprints(fetch, rows.dtype, width) for fetch, tables in fetches.items()}
    whole = [(fetch, t) for fetch in fetches if distinct <= known[fetch] for t in fetches[fetch].read(fetch)]
    copies = [(fetch, table, 0) for fetch, table in whole if is_copy(rows, table.rows)]
    if (trace := _aligned(part, samples, copies)) or part.is_time_first:
        return trace
    trace = {sample: set() for sample in wanted}
    for fetch, tables in fetches.items():
        present = {sample: row for sample, row in wanted.items() if prints[row] in known[fetch]}
        for table in tables.read(fetch) if present else ():
            for sample, row in present.items() if table.rows[0].numel() == width and table.may_hold(rows) else ():
                equal = _equal(rows[row].flatten(), table.rows.reshape(len(table.rows), -1)).all(1)
                trace[sample] |= {Slot(fetch, table.first + at, table.size) for at in equal.nonzero()[:, 0].tolist()}
    return {sample: slots for sample, slots in trace.items() if slots}


def _aligned(part: Part, samples: Sequence[int], matches: list[tuple[Fetch, Table, int]]) -> Trace:
    """Return the trace of an input whose rows are those of each table from a given one on."""
    if part.is_time_first:
        fetches = [f for f, table, _ in matches if not f.is_stacked and table.rows.shape[1:] == part.tensor.shape[1:]]
        return {sample: {Slot(fetch, sample, part.size) for fetch in fetches} for sample in samples if fetches}
    return {
        sample: {Slot(fetch, table.first + start + row, table.size) for fetch, table, start in matches}
        for sample, row in part.rows_for(samples).items()
        if matches
    }


def _first_row(view: Tensor, tensor: Tensor) -> int | None:
    """If each row of `view` lies within one row of `tensor`, in order, return the row at which it starts."""
    if view.dtype != tensor.dtype or view.device != tensor.device:
        return None
    offset = (view.data_ptr() - tensor.data_ptr()) // tensor.element_size()
    if (offset, view.shape, view.stride()) == (0, tensor.shape, tensor.stride()):
        return 0
    if not tensor.is_contiguous():
        return None
    width = tensor.numel() // len(tensor)
    start, inside = divmod(offset, width)
    last = inside + sum((size - 1) * stride for size, stride in zip(view.shape[1:], view.stride()[1:], strict=True))
    in_step = len(view) == 1 or view.stride(0) == width
    return start if in_step and last < width and 0 <= start <= len(tensor) - len(view) else None


def is_copy(tensor: Tensor, fetched: Tensor) -> bool:
    return tensor is fetched or (tensor.shape == fetched.shape and bool(_equal(tensor, fetched).all()))


def _equal(tensor: Tensor, fetched: Tensor) -> Tensor:
    """Compare by element, as if `fetched` had been moved and cast to another precision. NaN equals NaN."""
    both_float = tensor.is_floating_point() and fetched.is_floating_point()
    tensor = tensor.detach().to(fetched.device)
    fetched = fetched.detach().to(tensor.dtype if both_float else fetched.dtype)
    return (tensor == fetched) | (tensor.isnan() & fetched.isnan())
