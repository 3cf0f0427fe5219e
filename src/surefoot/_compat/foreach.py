"""torch's operations on whole lists of tensors. Where one is missing, a slower loop gives the same result."""

from bisect import bisect_left
from collections import defaultdict
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from surefoot._compat.probing import Feature


def _probe() -> None:
    pair = [torch.ones(1, device="cpu"), torch.ones(1, device="cpu")]
    ((grouped,), _), *_ = torch._C._group_tensors_by_device_and_dtype([pair], False).values()  # type: ignore[list-item]
    torch._C._nn.flatten_dense_tensors(pair)
    torch._foreach_norm(pair, 2, dtype=None)
    torch._foreach_copy_(pair[:1], grouped[1:])  # type: ignore[arg-type]


_first: Any = itemgetter(0)
FOREACH = Feature(_probe, without="Tensors are checked one at a time, which is slower.")


def group(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Split tensors into lists of one device and dtype, which one kernel launch can read."""
    if tensors and FOREACH.is_on:
        found = torch._C._group_tensors_by_device_and_dtype([tensors], False)  # type: ignore[list-item]
        return list(map(_first, map(_first, found.values())))
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return list(groups.values())


def join(tensors: list[Tensor]) -> Tensor:
    """Return a flat copy of the values of strided tensors, in no particular order."""
    # Making a flat view costs more than copying a small tensor, and a vector needs none.
    ordered = sorted(tensors, key=Tensor.dim)
    first, last = bisect_left(ordered, 1, key=Tensor.dim), bisect_left(ordered, 2, key=Tensor.dim)
    vectors, others = ordered[first:last], ordered[:first] + ordered[last:]
    flat = [torch._C._nn.flatten_dense_tensors(others)] if others and FOREACH.is_on else map(Tensor.flatten, others)
    return torch.cat([*vectors, *flat])


def norms(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    """Return a vector of the norms of tensors that are on one device."""
    if FOREACH.is_on:
        return torch.stack(torch._foreach_norm(tensors, order, dtype=dtype))
    return torch.stack([torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors])


def copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target."""
    if targets and FOREACH.is_on:
        pairs: Any = torch._C._group_tensors_by_device_and_dtype([targets, sources], False)  # type: ignore[list-item]
        for alike, _ in pairs.values():
            torch._foreach_copy_(*alike)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
