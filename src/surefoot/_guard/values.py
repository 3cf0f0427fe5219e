"""Turns whatever the loop observes into totals."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot._tensors.layouts import PLAIN_TYPES, real_values
from surefoot._tensors.scan import Total, add, as_total
from surefoot._tensors.trees import leaves


def total_of(name: str, value: Any) -> Total:
    """Return a scalar's value, a tensor's mean, or the sum of those in a container. Does not sync."""
    if type(value) in PLAIN_TYPES and value.dim() == 0 and value.is_floating_point():
        return as_total(value)
    return add([_total_of_leaf(name, leaf) for _, leaf in leaves(value) if leaf is not None])


def _total_of_leaf(name: str, leaf: Any) -> Total:
    if isinstance(leaf, (np.ndarray, np.generic)):
        leaf = torch.from_numpy(np.array(leaf, order="C"))
    if isinstance(leaf, Tensor):
        values = real_values(leaf)
        wide = values if values.dtype is torch.float64 else values.float()
        return as_total((wide / wide.numel()).sum())  # dividing first keeps large values from overflowing
    if isinstance(leaf, numbers.Real):
        return float(leaf)
    raise TypeError(f"{name} must be a tensor, an array or a number, not {type(leaf).__name__}")
