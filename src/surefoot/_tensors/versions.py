"""Tells whether a tensor was written to, without reading it."""

from torch import Tensor


def version(value: object) -> int:
    """Return a count that rises when a tensor is edited in place, or 0 for anything that keeps none."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0
