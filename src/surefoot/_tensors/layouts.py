"""Reduces every kind of tensor to plain real values that a reduction can read."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from surefoot._compat.subclasses import PLAIN_TYPES as PLAIN_TYPES
from surefoot._compat.subclasses import dispatches_itself, inner_tensors
from surefoot._compat.subclasses import local as local

#: The floating types that torch has reductions for; the 8-bit ones are missing.
REDUCIBLE = frozenset({torch.float64, torch.float32, torch.float16, torch.bfloat16})
CHUNK_ELEMENTS = 1 << 18
# It has no NaN or infinity, and torch cannot convert it.
_PACKED_FLOAT4 = getattr(torch, "float4_e2m1fn_x2", None)


def dtype_name(dtype: torch.dtype) -> str:
    """Return "float16" for `torch.float16`."""
    return str(dtype).removeprefix("torch.")


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """Return the ordinary tensors that hold a tensor's values on this rank. A meta or lazy tensor has none.

    For a quantized subclass these are its codes and scales, which are finite if its values are.
    """
    if type(tensor) in PLAIN_TYPES:
        return [] if tensor.is_meta else [tensor]
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return []
    tensor = local(tensor)
    if type(tensor) in PLAIN_TYPES or tensor.is_nested:
        return [tensor]
    if not dispatches_itself(type(tensor)):
        return [tensor.as_subclass(Tensor)]
    if inner := inner_tensors(tensor):
        return [part for wrapped in inner for part in plain_parts(wrapped)]
    return [tensor] if tensor.data_ptr() else []


def stored_values(tensor: Tensor) -> Tensor:
    """Return the values that a tensor stores on this rank, as a strided tensor; a view where possible."""
    if nn.parameter.is_lazy(tensor):
        return torch.empty(0)
    tensor = local(tensor).detach()
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values")
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()] or [torch.empty(0)])
    if tensor.layout is torch.strided:
        return tensor
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return tensor.coalesce().values() if tensor.is_sparse else tensor.values()


def real_values(tensor: Tensor) -> Tensor:
    """Like `stored_values`, with a last axis for the two parts of a complex number."""
    values = stored_values(tensor)
    if not values.is_complex():
        return values
    # Conjugating does not change what is finite, and clearing the flag avoids a copy.
    return torch.view_as_real(values.conj() if values.is_conj() else values)


def floating_values(tensor: Tensor) -> list[Tensor]:
    """Return all that could be NaN or infinite in a tensor of any kind, as real, strided, non-empty tensors."""
    parts = [real_values(part) for part in plain_parts(tensor) if part.is_floating_point() or part.is_complex()]
    return [part for part in parts if part.numel() and part.dtype is not _PACKED_FLOAT4]


def chunks(values: Tensor) -> Iterator[Tensor]:
    """Yield small flat pieces of a strided tensor in index order, in a type that torch can compute with."""
    if values.numel() <= CHUNK_ELEMENTS:
        narrow = values.is_floating_point() and values.dtype not in REDUCIBLE
        yield values.reshape(-1).float() if narrow else values.reshape(-1)
        return
    rows = CHUNK_ELEMENTS // values[0].numel()
    for part in values.split(rows) if rows else values:
        yield from chunks(part)
