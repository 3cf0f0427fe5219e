"""The finite scan: one reduction that proves tensors finite, and an exact second look if it does not.

A sum is finite only if every term is. The converse fails, since large finite terms overflow. Tensors may be of any
dtype, layout and subclass, on any device. Those without floating values, such as meta tensors, count as finite.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from surefoot._compat import foreach
from surefoot._tensors.layouts import PLAIN_TYPES, REDUCIBLE, chunks, floating_values

K = TypeVar("K")
#: A number where reading it is free, which is on the CPU. Otherwise a float32 tensor that has not been read.
DeferredScalar = float | Tensor

# Below this size a call costs more than the values do, so CPU tensors are joined, a bounded number at a time.
_SMALL_ELEMENTS = 4096
_JOINED_TENSORS = 256
_HALF_BLOCK, _HALF_ROW = 1 << 21, 1 << 12
# Totals on a device are float32, in which a finite float64 must stay finite.
_LARGEST_TOTAL = 1e38

_NUMBERS = frozenset({float, int, bool})
_layout, _is_nested = attrgetter("layout"), attrgetter("is_nested")


def is_finite(tensor: Tensor) -> bool:
    """Return whether a tensor is free of NaN and infinity. Syncs its device."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested
    if is_plain and tensor.is_cpu and tensor.dtype in REDUCIBLE:  # taking it apart would cost a fifth of the read
        return _is_finite(tensor.detach() if tensor.requires_grad else tensor)
    return all(map(_is_finite, floating_values(tensor)))


def _is_finite(values: Tensor) -> bool:
    if values.dtype not in REDUCIBLE:
        return all(map(_is_finite, chunks(values)))
    return _has_finite_sum(values) or (math.isfinite(values.amax().item()) and math.isfinite(values.amin().item()))


def _has_finite_sum(values: Tensor) -> bool:
    if values.dtype is not torch.float16 or values.numel() <= (_HALF_BLOCK if values.is_cpu else _HALF_ROW):
        return math.isfinite(values.sum().item())
    # A float16 sum overflows at 65504, and on the CPU widening copies. Short rows seldom overflow, but on some
    # processors they take twice as long as one long sum, so they are only for what follows an overflow.
    if values.is_cpu and values.is_contiguous():
        values = values.view(-1)
        while len(values) and math.isfinite(values[:_HALF_BLOCK].sum().item()):
            values = values[_HALF_BLOCK:]
        whole = len(values) - len(values) % _HALF_ROW
        sums = torch.cat([values[:whole].view(-1, _HALF_ROW).sum(1), values[whole:]])
    else:
        sums = values.sum(max(range(values.dim()), key=values.size))
    return math.isfinite(sums.float().sum().item())


def largest_magnitude(values: Tensor) -> Tensor:
    """Return a scalar that is finite only if a dense tensor is, from one kernel and no memory. Does not sync."""
    return torch.linalg.vector_norm(values.detach() if values.requires_grad else values, math.inf)


def nonfinite_among(named: Iterable[tuple[K, Tensor]]) -> list[tuple[K, Tensor]]:
    """Return the pairs whose tensor is not finite, with one sync in all."""
    pairs = list(named)
    return [pair for pair, finite in zip(pairs, which_finite(t for _, t in pairs), strict=True) if not finite]


def has_nan(tensor: Tensor) -> bool:
    """Return whether a tensor holds NaN, which unlike an infinity is seldom there on purpose. Syncs its device."""
    suspects = [values for values in floating_values(tensor) if not _is_finite(values)]
    return any(chunk.isnan().any() for values in suspects for chunk in chunks(values))


def all_tensors_finite(tensors: Iterable[Tensor]) -> bool:
    """Return whether all the tensors are finite, with one sync for all that are on accelerators."""
    small: list[Tensor] = []
    large: list[Tensor] = []
    on_devices: list[Tensor] = []
    for tensor in tensors:
        is_small = type(tensor) in PLAIN_TYPES and tensor.numel() <= _SMALL_ELEMENTS
        (on_devices if not tensor.is_cpu else small if is_small else large).append(tensor)
    if not math.isfinite(square_sum(small)):
        large += small
    return all(map(is_finite, large)) and math.isfinite(finite_check_sum(on_devices))


def which_finite(tensors: Iterable[Tensor]) -> list[bool]:
    """Return `is_finite` of each tensor, with one sync in all."""
    sums = [(0.0 if is_finite(t) else math.nan) if t.is_cpu else finite_check_sum([t]) for t in tensors]
    return [*map(math.isfinite, read(sums))]


def finite_check_sum(tensors: list[Tensor]) -> DeferredScalar:
    """Return 0 if all the tensors are finite, however large, and otherwise NaN. Does not sync.

    On an accelerator this costs what `square_sum` does. On the CPU it is several times slower.
    """
    groups = [[tensor for tensor in group if tensor.numel()] for group in _groups(tensors)]
    with torch.no_grad():
        return add([deferred(foreach.norms(group, math.inf).mul(0).sum()) for group in groups if group])


def square_sum(tensors: list[Tensor]) -> DeferredScalar:
    """Return the sum of the squares of all floating values, which is finite only if they all are.

    It reads each value once. On an accelerator it uses batched kernels and does not sync.
    """
    totals: list[DeferredScalar] = []
    with torch.no_grad():
        for group in _groups(tensors):
            if (first := group[0]).is_cpu and first.dtype is torch.float32:
                totals.append(_sum_of_dot_products(group))
                continue
            # A float16 norm would overflow early. Widening is free, except on the CPU, where it copies.
            widen = first.dtype is torch.float16 or (first.dtype is torch.bfloat16 and not first.is_cpu)
            total = foreach.norms(group, dtype=torch.float32 if widen else None).float().square().sum()
            totals.append(total.item() if total.is_cpu else total)
    return totals[0] if len(totals) == 1 else add(totals)


def _groups(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Return the floating values as lists of strided tensors of one device and one dtype that torch can reduce."""
    # `map` keeps Python out of these loops, which would cost a small model as much as the scan itself.
    are_plain = PLAIN_TYPES.issuperset(map(type, tensors)) and {torch.strided}.issuperset(map(_layout, tensors))
    if not are_plain or any(map(_is_nested, tensors)):
        tensors = [values for tensor in tensors for values in floating_values(tensor)]
    groups = []
    for group in foreach.group(tensors):
        if (first := group[0]).dtype in REDUCIBLE:
            groups += [group] * (not first.is_meta)
        elif first.is_floating_point() or first.is_complex():
            groups += [[chunk] for tensor in group for values in floating_values(tensor) for chunk in chunks(values)]
    return groups


def _sum_of_dot_products(tensors: list[Tensor]) -> float:
    """On the CPU, a dot product is the fastest way to read float32."""
    ordered, total = sorted(tensors, key=Tensor.numel), 0.0
    small = bisect_right(ordered, _SMALL_ELEMENTS, key=Tensor.numel)
    for start in range(0, small, _JOINED_TENSORS):
        flat = foreach.join(ordered[start : min(start + _JOINED_TENSORS, small)])
        total += flat.dot(flat).item()
    for tensor in ordered[small:]:
        total += (
            (flat := tensor.flatten()).dot(flat).item() if tensor.is_contiguous() else tensor.norm().square().item()
        )
    return total


def deferred(scalar: DeferredScalar) -> DeferredScalar:
    """Return a one-element tensor's value if reading it is free, and otherwise a copy of it."""
    if not isinstance(scalar, Tensor):
        return scalar
    if scalar.is_cpu:
        return scalar.item()
    value = scalar.detach().reshape(())
    if value.dtype is torch.float64:
        value = value.clamp(-_LARGEST_TOTAL, _LARGEST_TOTAL).where(value.isfinite(), value)
    return value.to(torch.float32, copy=True)


def add(totals: Sequence[DeferredScalar]) -> DeferredScalar:
    """Add totals, which may be on different devices, without a sync."""
    known, unread = 0.0, []
    for each in totals:
        if isinstance(each, Tensor):
            unread.append(each)
        else:
            known += each
    if not unread:
        return known
    total = unread[0] if len(unread) == 1 else torch.stack([t.to(unread[0].device) for t in unread]).sum()
    return total + known if known else total


def stack(values: Sequence[DeferredScalar], device: torch.device) -> Tensor:
    """Join numbers, scalars and vectors, in order, into a new float32 vector. On CUDA this does not sync."""
    runs: list[Any] = [[]]  # lists of numbers, with the unread tensors between them
    for value in [v.tolist() if isinstance(v, Tensor) and v.is_cpu else v for v in values]:
        if isinstance(value, Tensor):
            runs += [value, []]
        else:
            runs[-1] += value if isinstance(value, list) else [value]
    known = torch.tensor([number for run in runs[::2] for number in run], dtype=torch.float32, device="cpu")
    # CUDA has read the source when the call returns. MPS reads it later, when it may have been freed.
    known = known.to(device, non_blocking=device.type == "cuda")
    if len(runs) == 1:
        return known
    runs[::2] = known.split([*map(len, runs[::2])])
    return _concatenate(runs, device)


def _concatenate(tensors: list[Tensor], device: torch.device) -> Tensor:
    return torch.cat([tensor.detach().to(device, torch.float32).flatten() for tensor in tensors])


def unstack(numbers: Iterable[float], values: Iterable[DeferredScalar]) -> list[Any]:
    """Undo `stack`: return a number for each number or scalar among `values`, and a list for each vector."""
    source = iter(numbers)
    return [[next(source) for _ in range(len(v))] if getattr(v, "ndim", 0) else next(source) for v in values]  # type: ignore[arg-type]


def read(values: Sequence[DeferredScalar] | dict[str, DeferredScalar]) -> Any:
    """Return a list or dict like `values`, with numbers for its scalars and lists for its vectors. One sync."""
    if isinstance(values, dict):
        is_read = _NUMBERS.issuperset(map(type, values.values()))
        return values if is_read else dict(zip(values, read(list(values.values())), strict=True))
    unread = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
    results = iter(unstack(_concatenate(unread, unread[0].device).tolist(), unread) if unread else ())
    return [(v.tolist() if v.is_cpu else next(results)) if isinstance(v, Tensor) else float(v) for v in values]
