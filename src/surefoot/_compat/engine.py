"""Looking at a call of autograd's engine, which `backward`, `grad` and `torch.func` all make."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from surefoot._compat.interception import without_dispatch_modes


def roots_and_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Tensor], list[Tensor] | None]:
    """Return what a call of the engine starts from, and the tensors whose gradients it returns, if it returns any."""
    roots = [root for root in args[0] if isinstance(root, Tensor)]
    return roots, None if kwargs["accumulate_grad"] else list(args[4])


def unwrapped(tensor: Tensor) -> Tensor:
    """Return the tensor that a transform of `torch.func` was given."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


@contextmanager
def unobserved() -> Iterator[None]:
    """Keep torch calls from the program's modes and transforms, and from its graph."""
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch(), without_dispatch_modes(), torch.no_grad():
        yield
