"""Small facts about tensors, optimizers and scalers that torch keeps in private attributes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surefoot._tensors.scan import Total, as_total


def write_counts(tensors: Sequence[Tensor]) -> list[int]:
    """Return how often each tensor has been written in place. Writes through `.data` are not counted."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # asking each tensor first would double the cost of every step's calls
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def step_hook_count(optimizer: Optimizer) -> int:
    """Return how many hooks run around the optimizer's step."""
    return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)


def loss_scale(scaler: Any) -> Total:
    """Return a GradScaler's scale without the sync of `get_scale`."""
    return scaler._init_scale if scaler._scale is None else as_total(scaler._scale)
