"""The floating-point types that a forward pass used, read from its autograd graph."""

from typing import Any

import torch
from torch import Tensor

from surefoot._compat.probing import Feature


def _dtypes(root: Tensor) -> set[torch.dtype]:
    seen: set[Any] = {None}
    pending: list[Any] = [root.grad_fn]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {output.dtype for node in seen - {None} for output in node._input_metadata}


def _probe() -> None:
    with torch.inference_mode(False), torch.enable_grad():
        _dtypes(torch.ones(1, device="cpu", requires_grad=True).neg())


_METADATA = Feature(_probe, without="fp16 is checked only in a run with a GradScaler or fp16 weights.")


def dtypes_behind(loss: Tensor) -> set[torch.dtype]:
    """Return the dtypes of the differentiable values that led to a loss, as far as they are known."""
    return _dtypes(loss) if _METADATA else set()
