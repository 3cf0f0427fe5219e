"""Numbers and tensors as they appear in a hint."""

import math

import torch

from surefoot._records import TensorSummary
from surefoot._tensors.layouts import dtype_name


def number(value: float) -> str:
    """Return a number in four digits, or in more if that would round it to 1, where many domains end."""
    if math.isnan(value):
        return "NaN"
    return f"{value + 0:.{9 if 0 < abs(abs(value) - 1) < 1e-3 else 4}g}"


def dtype_limit(dtype: torch.dtype) -> str:
    """Return a phrase for the largest value of a dtype."""
    return f"the largest {dtype_name(dtype)}, {torch.finfo(dtype).max:.5g}"


def magnitude(summary: TensorSummary) -> float:
    """Return the largest absolute value among a tensor's finite ones."""
    return max(abs(summary.minimum or 0), abs(summary.maximum or 0))


def extent(summary: TensorSummary) -> str:
    """Return an operand's name, shape and range."""
    parts = [] if summary.bad == 0 else [summary.status]
    if summary.minimum is not None and summary.maximum is not None:
        low, high = number(summary.minimum), number(summary.maximum)
        parts.insert(0, f"all {low}" if low == high else f"from {low} to {high}")
    return f"{summary.name} {list(summary.shape)} {' with '.join(parts) or 'empty'}"
