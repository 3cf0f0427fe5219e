"""Tells an infinity that serves as a mask from one that is used as a number."""

import math
from dataclasses import replace

from torch import Tensor

from surefoot._diagnosis.origins import Kind, Origin, Trail

_MOVES = {"clone", "copy", "_to_copy", "cat", "stack", "repeat", "constant_pad_nd", "index_put", "scatter"}
_APPLIES = {"add", "baddbmm", "where", "masked_fill", "triu", "tril", "minimum"}
_SCALES = {"sub", "rsub", "mul", "div", "_log_softmax"}
_CONSUMES = ("softmax", "attention", "logsumexp")


def carries_mask(op: str) -> bool:
    """Return whether an operation passes a mask on as a mask."""
    return op in _MOVES or op in _APPLIES or op in _SCALES


def may_be_mask(tensor: Tensor) -> bool:
    """Return whether a tensor's only bad value is -inf."""
    return not tensor.is_complex() and bool((tensor < math.inf).all())


def presume_mask(trail: Trail, tensor: Tensor) -> Trail:
    """Return the trail of a tensor that was given to the step, and whose -inf may be a mask.

    In a matrix of zeros it is one. Elsewhere it may be, as in a position bias, and its use decides.
    """
    if not may_be_mask(tensor):
        return trail
    mask = Origin(Kind.DELIBERATE, name=trail.origin.name)
    is_certain = tensor.dim() > 1 and bool(((tensor == 0) | tensor.isneginf()).all())
    return Trail(mask) if is_certain else replace(trail, origin=mask, otherwise=trail.origin)


def judge_mask(trail: Trail, op: str) -> Trail:
    """Return what a trail that may be a mask is, now that it enters an operation."""
    if trail.otherwise is None or op in _MOVES or op in _APPLIES:
        return trail
    if any(part in op for part in _CONSUMES):
        return replace(trail, otherwise=None)
    return replace(trail, origin=trail.otherwise, otherwise=None)
