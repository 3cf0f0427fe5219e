"""The finite scan: one reduction that proves tensors finite, and an exact second look if it does not.

A sum is finite only if every term is. The converse fails, since large finite terms overflow. Tensors may be of any
dtype, layout and subclass, on any device. Those without floating values, such as meta tensors, count as finite.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from surefoot._compat import foreach
from surefoot._tensors.layouts import PLAIN_TYPES, REDUCIBLE, chunks, floating_values

#: A number where reading it is free, which is on the CPU. Otherwise a float32 tensor that has not been read.
DeferredScalar = float | Tensor

# Below this size a call costs more than the values do, so CPU tensors are joined, a bounded number at a time.
_SMALL_ELEMENTS = 4096
_JOINED_TENSORS = 256
_HALF_BLOCK, _HALF_ROW = 1 << 21, 1 << 12
# Totals on a device are float32, in which a finite float64 must stay finite.
_LARGEST_TOTAL = 1e38

_layout, _is_nested = attrgetter("layout"), attrgetter("is_nested")


def is_finite(tensor: Tensor) -> bool:
    """Return whether a tensor is free of NaN and infinity. Syncs its device."""
    return all(map(_is_finite, floating_values(tensor)))


def _is_finite(values: Tensor) -> bool:
    if values.dtype not in REDUCIBLE:
        return all(map(_is_finite, chunks(values)))
    return _has_finite_sum(values) or (math.isfinite(values.amax().item()) and math.isfinite(values.amin().item()))


def _has_finite_sum(values: Tensor) -> bool:
    if values.dtype is not torch.float16 or values.numel() <= _HALF_ROW:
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
    return _total(_batches(tensors)) if tensors else 0.0


def _is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _are_plain(tensors: list[Tensor]) -> bool:
    # `map` keeps Python out of these loops, which would cost a small model as much as the scan itself.
    return (
        PLAIN_TYPES.issuperset(map(type, tensors))
        and {torch.strided}.issuperset(map(_layout, tensors))
        and not any(map(_is_nested, tensors))
    )


def _groups(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield the floating values as lists of strided tensors of one device and one dtype that torch can reduce."""
    if not _are_plain(tensors):
        tensors = [values for tensor in tensors for values in floating_values(tensor)]
    for group in foreach.group(tensors):
        if group[0].is_meta or _is_integral(group[0]):
            continue
        if group[0].dtype in REDUCIBLE:
            yield group
        else:
            yield from ([chunk] for tensor in group for values in floating_values(tensor) for chunk in chunks(values))


def _batches(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield the lists that are read with one call each."""
    for group in _groups(tensors):
        if not _has_fast_dot(group[0]):
            yield group
            continue
        if max(map(Tensor.numel, group)) > _SMALL_ELEMENTS:
            yield from ([tensor] for tensor in group if tensor.numel() > _SMALL_ELEMENTS)
            group = [tensor for tensor in group if tensor.numel() <= _SMALL_ELEMENTS]
        yield from (group[start : start + _JOINED_TENSORS] for start in range(0, len(group), _JOINED_TENSORS))


def _has_fast_dot(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is torch.float32


def _total(batches: Iterable[list[Tensor]]) -> DeferredScalar:
    with torch.no_grad():
        return add([*map(_square_sum, batches)])


def _square_sum(batch: list[Tensor]) -> DeferredScalar:
    first = batch[0]
    if _has_fast_dot(first) and (len(batch) > 1 or first.is_contiguous()):
        flat = foreach.join(batch) if len(batch) > 1 else first.flatten()
        return flat.dot(flat).item()
    # A float16 norm would overflow early. Widening is free, except on the CPU, where it copies.
    widen = first.dtype is torch.float16 or (first.dtype is torch.bfloat16 and not first.is_cpu)
    total = foreach.norms(batch, dtype=torch.float32 if widen else None).float().square().sum()
    return total.item() if total.is_cpu else total


def deferred(scalar: Tensor) -> DeferredScalar:
    """Return a one-element tensor's value if reading it is free, and otherwise a copy of it."""
    if scalar.is_cpu:
        return scalar.item()
    value = scalar.detach().reshape(())
    if value.dtype is torch.float64:
        value = value.clamp(-_LARGEST_TOTAL, _LARGEST_TOTAL).where(value.isfinite(), value)
    return value.to(torch.float32, copy=True)


def add(totals: Sequence[DeferredScalar]) -> DeferredScalar:
    """Add totals, which may be on different devices, without a sync."""
    if len(totals) == 1:
        return totals[0]
    unread = [total for total in totals if isinstance(total, Tensor)]
    known = sum([total for total in totals if not isinstance(total, Tensor)], 0.0)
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


def read(values: Sequence[DeferredScalar] | Mapping[str, DeferredScalar]) -> Any:
    """Return a list or dict like `values`, with numbers for its scalars and lists for its vectors. One sync."""
    if isinstance(values, Mapping):
        return dict(zip(values, read(list(values.values())), strict=True))
    unread = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
    results = iter(unstack(_concatenate(unread, unread[0].device).tolist(), unread) if unread else ())
    return [(v.tolist() if v.is_cpu else next(results)) if isinstance(v, Tensor) else float(v) for v in values]
