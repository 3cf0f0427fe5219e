"""Pinned memory for copies of a GPU's tensors. torch rounds each block up to a power of two, so they share blocks."""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 64
_LARGEST_SHARED_BLOCK = 2**30


class _Layout(NamedTuple):
    block_sizes: list[int]
    #: By each tensor's index, its block and its offset there.
    places: dict[int, tuple[int, int]]


def needs_pinning(tensor: Tensor) -> bool:
    """Return whether a copy of it can be queued without a sync, if it goes to pinned memory."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_quantized
    return is_plain and tensor.device.type in ("cuda", "xpu") and tensor.numel() > 0


def pinned_bytes(tensors: list[Tensor]) -> int:
    return sum(_lay_out(tensors).block_sizes)


def pinned_like(tensors: list[Tensor]) -> list[Tensor]:
    """Return an empty CPU tensor for each. torch reuses the blocks once all their tensors have been freed."""
    sizes, places = _lay_out(tensors)
    blocks = list(map(_allocate, sizes))
    starts = (blocks[block][offset:] for _, (block, offset) in sorted(places.items()))
    return [start[: t.nbytes].view(t.dtype).view(t.shape) for start, t in zip(starts, tensors, strict=True)]


def _lay_out(tensors: list[Tensor]) -> _Layout:
    """Put each tensor, the largest first, into the first block that has room."""
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    layout, used, left = _Layout([], {}), list[int](), sum(sizes)
    for index, size in sorted(enumerate(sizes), key=lambda pair: -pair[1]):
        block = next((n for n, room in enumerate(layout.block_sizes) if used[n] + size <= room), len(used))
        if block == len(used):
            can_be_filled = min(1 << (left.bit_length() - 1), _LARGEST_SHARED_BLOCK)
            layout.block_sizes.append(max(1 << (size - 1).bit_length(), can_be_filled))
            used.append(0)
        layout.places[index] = block, used[block]
        used[block] += size
        left -= size
    return layout


def _allocate(size: int) -> Tensor:
    with suppress(RuntimeError):  # the system limits how much memory can be pinned
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.empty(size, dtype=torch.uint8, device="cpu")
