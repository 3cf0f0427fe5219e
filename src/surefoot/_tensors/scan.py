"""The finite scan: one reduction that proves a tensor finite, and an exact second look if it does not.

A sum is finite only if every term is. The converse fails, since large finite terms overflow.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from surefoot._tensors.layouts import PLAIN_TYPES, REDUCIBLE, chunks, real_values

#: A sum that is a number for tensors on the CPU, and stays on the device, unread, for the others.
Total = float | Tensor

# Below this size a call costs more than the values do, so tensors are read together.
_SMALL_ELEMENTS = 4096
_BUNDLE_TENSORS = 64
# float16 sums overflow at 65504, so long tensors are summed in rows.
_HALF_ROW = 4096
# Totals on a device are float32, in which a finite float64 must stay finite.
_LARGEST_TOTAL = 1e38

_flatten = torch._C._nn.flatten_dense_tensors


def is_finite(tensor: Tensor) -> bool:
    """Return whether a tensor of any type and layout is free of NaN and infinity. Syncs its device."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    values = real_values(tensor)
    if values.dtype not in REDUCIBLE:
        return all(map(is_finite, chunks(values)))
    if math.isfinite(_rough_sum(values).item()):
        return True
    return math.isfinite(values.amax().item()) and math.isfinite(values.amin().item())


def has_nan(tensor: Tensor) -> bool:
    """Return whether a tensor holds NaN, which unlike an infinity is seldom there on purpose. Syncs its device."""
    return not is_finite(tensor) and any(chunk.isnan().any() for chunk in chunks(real_values(tensor)))


def _rough_sum(values: Tensor) -> Tensor:
    if values.dtype is not torch.float16 or values.numel() <= _HALF_ROW:
        return values.sum()
    if not values.is_contiguous():
        longest = max(range(values.dim()), key=values.size)
        return values.sum(longest).float().sum()
    flat = values.view(-1)
    whole = len(flat) - len(flat) % _HALF_ROW
    return flat[:whole].view(-1, _HALF_ROW).sum(1).float().sum() + flat[whole:].sum().float()


def all_tensors_finite(tensors: Iterable[Tensor]) -> bool:
    """Return whether all the tensors are finite, with one sync for all that are on accelerators."""
    alone: list[Tensor] = []
    together: list[Tensor] = []
    for tensor in tensors:
        large = type(tensor) not in PLAIN_TYPES or tensor.numel() > _SMALL_ELEMENTS
        (alone if large and tensor.is_cpu else together).append(tensor)
    if not math.isfinite(square_sum(together)):
        alone += together
    return all(map(is_finite, alone))


def square_sum(tensors: list[Tensor]) -> Total:
    """Return the sum of the squares of all floating values, which is finite only if they all are.

    It reads each value once. On an accelerator it uses batched kernels and does not sync.
    """
    grad_mode = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)  # the context manager costs as much as a small model's scan
    try:
        flat = _as_one_bundle(tensors)
        return _sorted_square_sum(tensors) if flat is None else _self_dot(flat)
    finally:
        torch._C._set_grad_enabled(grad_mode)


def _as_one_bundle(tensors: list[Tensor]) -> Tensor | None:
    """Join a small model's tensors without asking each what it is, which would take as long as their scan."""
    if not (0 < len(tensors) <= _BUNDLE_TENSORS and tensors[0].is_cpu and PLAIN_TYPES.issuperset(map(type, tensors))):
        return None
    if sum(map(Tensor.numel, tensors)) > _BUNDLE_TENSORS * _SMALL_ELEMENTS:
        return None
    try:
        flat = _flatten(tensors)
    except RuntimeError:  # sparse ones, for instance
        return None
    return flat if flat.dtype is torch.float32 and not flat.is_nested else None


def _sorted_square_sum(tensors: list[Tensor]) -> Total:
    small: list[Tensor] = []
    others: list[Tensor] = []
    total = 0.0
    for tensor in tensors:
        usual = type(tensor) in PLAIN_TYPES and tensor.dtype is torch.float32 and tensor.is_cpu
        if not usual or tensor.layout is not torch.strided or tensor.is_nested:
            others.append(tensor)
        elif tensor.numel() <= _SMALL_ELEMENTS:
            small.append(tensor)
        elif tensor.is_contiguous():
            total += _self_dot(tensor.view(-1))
        else:
            others.append(tensor)
    for start in range(0, len(small), _BUNDLE_TENSORS):
        total += _self_dot(_flatten(small[start : start + _BUNDLE_TENSORS]))
    return add([total, *_batched_square_sums(others)]) if others else total


def _self_dot(flat: Tensor) -> float:
    return flat.dot(flat).item()


def _batched_square_sums(tensors: list[Tensor]) -> list[Total]:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    totals: list[Total] = []
    for tensor in tensors:
        if tensor.is_floating_point() or tensor.is_complex():
            values = real_values(tensor)
            if values.dtype not in REDUCIBLE:
                totals += [square_sum([chunk]) for chunk in chunks(values)]
            elif values.numel():
                groups.setdefault((values.device, values.dtype), []).append(values)
    for (device, dtype), group in groups.items():
        # A float16 norm would overflow early. Widening is free, except on the CPU, where it copies.
        widen = dtype is torch.float16 or (dtype is torch.bfloat16 and device.type != "cpu")
        norms = torch._foreach_norm(group, 2, dtype=torch.float32 if widen else None)
        totals.append(as_total(torch.stack(norms).float().square().sum()))
    return totals


def as_total(scalar: Tensor) -> Total:
    """Return a one-element tensor's value if reading it is free, and otherwise a copy of it."""
    if scalar.is_cpu:
        return scalar.item()
    value = scalar.detach().reshape(())
    if value.dtype is torch.float64:
        value = value.clamp(-_LARGEST_TOTAL, _LARGEST_TOTAL).where(value.isfinite(), value)
    return value.to(torch.float32, copy=True)


def add(totals: Sequence[Total]) -> Total:
    """Add totals, which may be on different devices, without a sync."""
    unread = [total for total in totals if isinstance(total, Tensor)]
    if not unread:
        return sum(totals, 0.0)
    on_one_device = torch.stack([total.to(unread[0].device, non_blocking=True) for total in unread])
    return on_one_device.sum() + sum(total for total in totals if not isinstance(total, Tensor))


def stack(totals: Sequence[Total], device: torch.device) -> Tensor:
    """Put totals into one float32 tensor without a sync."""
    known = [0.0 if isinstance(total, Tensor) else total for total in totals]
    stacked = torch.tensor(known, dtype=torch.float32).to(device, non_blocking=True)
    for index, total in enumerate(totals):
        if isinstance(total, Tensor):
            stacked[index] = total
    return stacked


def read(totals: Sequence[Total]) -> list[float]:
    """Return totals as numbers, with at most one sync."""
    for total in totals:
        if isinstance(total, Tensor):
            return stack(totals, total.device).tolist()
    return list(totals)  # type: ignore[arg-type]
