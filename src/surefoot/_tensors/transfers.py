"""Brings many tensors from an accelerator to the host with few syncs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from surefoot._compat import foreach

# Tensors are joined on the device first, in pieces of at most this share of their total size.
_STAGED_SHARE = 1 / 32


def to_lists(tensors: Sequence[Tensor]) -> list[list[Any]]:
    """Return the exact values of small tensors as flat lists, with a sync for each device and dtype."""
    lists: list[list[Any]] = [[]] * len(tensors)
    for group in _alike(tensors):
        values = iter(torch.cat([tensors[index].detach().flatten() for index in group]).tolist())
        for index in group:
            lists[index] = list(islice(values, tensors[index].numel()))
    return lists


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors on the CPU. Those that are there already are not copied."""
    joinable = [
        t for t in tensors if type(t) is Tensor and t.layout is torch.strided and not (t.is_cpu or t.is_quantized)
    ]
    limit = _STAGED_SHARE * sum(tensor.nbytes for tensor in joinable)
    copies: dict[int, Tensor] = {}
    for group in foreach.group(joinable):
        for piece in _pieces(group, limit):
            parts = torch.cat([tensor.flatten() for tensor in piece]).cpu().split([t.numel() for t in piece])
            copies |= {id(t): part.view(t.shape).clone() for t, part in zip(piece, parts, strict=True)}
    return [copies[id(tensor)] if id(tensor) in copies else tensor.cpu() for tensor in tensors]


def _alike(tensors: Sequence[Tensor]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(index)
    return list(groups.values())


def _pieces(tensors: list[Tensor], limit: float) -> Iterator[list[Tensor]]:
    """Leave out the tensors that are larger than a piece."""
    piece, size = list[Tensor](), 0
    for tensor in tensors:
        if tensor.nbytes <= limit:
            if size + tensor.nbytes > limit:
                yield piece
                piece, size = [], 0
            piece.append(tensor)
            size += tensor.nbytes
    if piece:
        yield piece
