"""Finds the samples of a step's inputs in the batches that were fetched."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot._data.fetches import Fetch
from surefoot._records import Diagnosis
from surefoot._tensors.trees import parse_batch


class Slot(NamedTuple):
    """A position in a fetched batch."""

    fetch: Fetch
    position: int


def find_samples(
    diagnosis: Diagnosis, samples: Sequence[int], inputs: Any, fetches: Sequence[Fetch]
) -> list[set[Slot]] | None:
    """Return, for each sample, the slots that hold it: several if their values are equal. None without proof.

    Every tensor that may carry the samples must be traced to the same slot. One that is not may be a mix of
    rows, or come from somewhere else.
    """
    tensors = {path: leaf for path, leaf in parse_batch(inputs).leaves() if _is_data(leaf)}
    if not tensors:
        return None
    size = diagnosis.batch_size or len(max(tensors.values(), key=Tensor.numel))
    if diagnosis.phase == "input" and diagnosis.path in tensors:
        # The bad value itself is here, so the other tensors only help to tell equal batches apart.
        blamed = _trace({diagnosis.path: tensors[diagnosis.path]}, size, samples, fetches)
        if blamed and all(len(slots) == 1 for slots in blamed):
            return blamed
    return _trace(tensors, size, samples, fetches)


def _is_data(leaf: Any) -> bool:
    if not isinstance(leaf, Tensor) or isinstance(leaf, nn.Parameter):
        return False
    return leaf.layout == torch.strided and not leaf.is_nested and leaf.dim() > 0 and leaf.numel() > 0


def _trace(
    tensors: dict[str, Tensor], size: int, samples: Sequence[int], fetches: Sequence[Fetch]
) -> list[set[Slot]] | None:
    delivered = [(fetch, path, t) for fetch in fetches for path, t in fetch.tensors().items() if _is_data(t)]
    traces, untraced = [], []
    for path, tensor in tensors.items():
        if size in tensor.shape[:2]:
            fitting = [(f, t) for f, _, t in delivered if len(tensor) == size or not f.is_stacked]
            if not (trace := _trace_tensor(tensor, samples, fitting)):
                untraced.append(tensor)
        else:  # a constant, or one item in a list of samples, which must still be in its place
            same = [f for f, at, t in delivered if f".{path}".endswith(f".{at}") and _is_copy(tensor, t)]
            trace = [{Slot(fetch, sample) for fetch in same if not fetch.is_stacked} for sample in samples]
        if trace and all(trace):
            traces.append(trace)
    slots = [set.intersection(*each) for each in zip(*traces, strict=True)]
    if not slots or not all(slots):
        return None
    # The guard copies a tensor before the loop writes to it, and then the original no longer shows a match.
    edited = [t for fetch in {s.fetch for s in set.union(*slots)} for t in fetch.edited()]
    are_copies = all(any(t.shape == tensor.shape and not _is_copy(tensor, t) for t in edited) for tensor in untraced)
    return slots if are_copies else None


def _trace_tensor(
    tensor: Tensor, samples: Sequence[int], delivered: list[tuple[Fetch, Tensor]]
) -> list[set[Slot]] | None:
    """Try the proofs from the strongest on: the same memory, equal tensors, equal rows."""
    views = [(fetch, start) for fetch, other in delivered if (start := _first_row(tensor, other)) is not None]
    if not views:
        tensor = tensor.detach().cpu()
        views = [(fetch, 0) for fetch, t in delivered if _is_copy(tensor, t)]
    if views:
        return [{Slot(fetch, start + sample) for fetch, start in views} for sample in samples]
    if max(samples) >= len(tensor):
        return None
    rows = tensor.reshape(len(tensor), -1)
    tables = [(fetch, t.reshape(len(t), -1)) for fetch, t in delivered if t[0].numel() == rows.shape[1]]
    slots = [
        {Slot(fetch, row) for fetch, t in tables for row in _equal(rows[sample], t).all(1).nonzero()[:, 0].tolist()}
        for sample in samples
    ]
    return slots if all(slots) else None


def _first_row(view: Tensor, tensor: Tensor) -> int | None:
    """If each row of `view` lies within one row of `tensor`, in order, return the row at which it starts."""
    if view is tensor:
        return 0
    same_memory = view.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
    if not (same_memory and view.dtype == tensor.dtype and tensor.is_contiguous()):
        return None
    width = tensor[0].numel()
    start, inside = divmod(int(view.storage_offset()) - int(tensor.storage_offset()), width)
    last = inside + sum((size - 1) * stride for size, stride in zip(view.shape[1:], view.stride()[1:], strict=True))
    in_step = len(view) == 1 or view.stride(0) == width
    return start if in_step and last < width and 0 <= start <= len(tensor) - len(view) else None


def _is_copy(tensor: Tensor, fetched: Tensor) -> bool:
    return tensor is fetched or (tensor.shape == fetched.shape and bool(_equal(tensor, fetched).all()))


def _equal(tensor: Tensor, fetched: Tensor) -> Tensor:
    """Compare by element, as if `fetched` had been moved and cast to another precision. NaN equals NaN."""
    both_float = tensor.is_floating_point() and fetched.is_floating_point()
    fetched = fetched.detach().to(tensor.device, tensor.dtype if both_float else fetched.dtype)
    return (tensor == fetched) | (tensor.isnan() & fetched.isnan())
