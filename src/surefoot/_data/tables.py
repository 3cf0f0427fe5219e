"""The tensors of a delivered batch as tables with a row for each sample, and a quick way to rule a batch out."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot._data.fetches import Fetch

_COLUMNS_READ = 32
_MULTIPLIERS = [pow(0x5851F42D4C957F2D, n + 1, 2**63) for n in range(_COLUMNS_READ)]


class Table(NamedTuple):
    """`rows` are the samples from position `first` on, if the batch is read as having `size` of them."""

    rows: Tensor
    first: int
    size: int

    def may_hold(self, rows: Tensor) -> bool:
        """Stacked samples may have been reshaped. The items of a list are known by their shapes too."""
        return self.size == len(self.rows) or rows.shape[1:] == self.rows.shape[1:]


class Tables:
    """What is kept here of a fetch is only numbers. They may be out of date, so a hit is no proof."""

    def __init__(self, fetch: Fetch) -> None:
        self._spans = {path: _span(tensor) for path, tensor in fetch.tensors().items() if is_data(tensor)}
        self._places: dict[str, list[tuple[int, int]]] = {}
        if fetch.source.batched and not fetch.source.keeps_order:
            self._places = _places_in_lists(self._spans, len(fetch.keys))
        self._fingerprints: dict[tuple[torch.dtype, int], set[int]] = {}

    def paths_at(self, address: int) -> list[str]:
        """Return the entries whose memory had this address."""
        return [path for path, (start, end) in self._spans.items() if start <= address < end]

    def read(self, fetch: Fetch, paths: Iterable[str] | None = None) -> list[Table]:
        """Return each tensor as stacked samples, and also as one sample if it may be an item of a list."""
        tables = []
        for path, tensor in fetch.tensors(self._spans if paths is None else paths).items():
            tables.append(Table(tensor, 0, len(tensor)))
            tables += [Table(tensor[None], place, size) for place, size in self._places.get(path, ())]
        return tables

    def fingerprints(self, fetch: Fetch, dtype: torch.dtype, width: int) -> set[int]:
        """Return those of all rows with `width` values, as if cast to `dtype`."""
        if (found := self._fingerprints.get((dtype, width))) is None:
            fitting = (table.rows for table in self.read(fetch) if table.rows.numel() == width * len(table.rows))
            found = self._fingerprints[dtype, width] = {each for rows in fitting for each in fingerprints(rows, dtype)}
        return found


def is_data(leaf: Any) -> bool:
    if not isinstance(leaf, Tensor) or isinstance(leaf, nn.Parameter):
        return False
    return leaf.layout == torch.strided and not leaf.is_nested and leaf.dim() > 0 and leaf.numel() > 0


def fingerprints(rows: Tensor, dtype: torch.dtype) -> list[int]:
    """Return a number for each row that is the same for equal rows, from a few of its values."""
    flat = rows.detach().reshape(len(rows), -1)
    few = flat[:, :: -(-flat.shape[1] // _COLUMNS_READ)].to("cpu", dtype)
    # Adding zero turns -0.0 into 0.0.
    bits = (few.real.double().nan_to_num() + 0.0).contiguous().view(torch.int64)
    return ((bits ^ (bits >> 32)) * bits.new_tensor(_MULTIPLIERS[: bits.shape[1]])).sum(1).tolist()


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _places_in_lists(paths: Iterable[str], rows: int) -> dict[str, list[tuple[int, int]]]:
    """Return for each path its places in the lists that may be those of the batch's samples, with their lengths."""
    lists: dict[tuple[str, ...], dict[int, set[tuple[str, ...]]]] = defaultdict(lambda: defaultdict(set))
    steps = {}
    for path in paths:
        keys = tuple(path.split("."))
        steps[path] = [(keys[:at], int(key), keys[at + 1 :]) for at, key in enumerate(keys) if key.isdecimal()]
        for owner, place, rest in steps[path]:
            lists[owner][place].add(rest)
    # The items of a list of samples have fields in common.
    lengths = {owner: max(items) + 1 for owner, items in lists.items() if set.intersection(*items.values())}
    longest = max((length for length in lengths.values() if length <= rows), default=0)
    return {
        path: [(place, longest) for owner, place, _ in found if lengths.get(owner) == longest]
        for path, found in steps.items()
    }
