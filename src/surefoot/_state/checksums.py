"""Tells whether tensors have changed, without a copy. Version counters miss writes through `.data`."""

from collections.abc import Iterable
from itertools import chain, islice

import torch
from torch import Tensor

from surefoot._tensors.layouts import plain_parts, stored_values
from surefoot._tensors.transfers import to_lists


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Return a sum of the bits that each tensor stores on this rank, the same on any device. Reads each once."""
    sums = [[_sum_of_bits(stored_values(part)) for part in plain_parts(tensor) if part.numel()] for tensor in tensors]
    values = chain.from_iterable(to_lists(list(chain.from_iterable(sums))))
    return [sum(islice(values, len(parts))) for parts in sums]


def _sum_of_bits(values: Tensor) -> Tensor:
    raw = values.contiguous().view(-1).view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole = len(raw) // 8 * 8
    return raw[:whole].view(torch.int64).sum() + raw[whole:].sum()
