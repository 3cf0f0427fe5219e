"""Tells a `loss_fn(model, batch)`, and its result, from what is mistaken for one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

LossFunction = Callable[[Any, Any], Tensor]


def require_loss_fn(loss_fn: object) -> None:
    is_criterion = any(kind.__module__ == nn.MSELoss.__module__ for kind in type(loss_fn).__mro__)
    if not callable(loss_fn) or is_criterion:
        raise TypeError(
            f"loss_fn must be a function of (model, batch), not {type(loss_fn).__name__}. "
            "For a criterion, pass lambda model, batch: criterion(model(batch[0]), batch[1])."
        )


def checked_loss(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss_fn must return a tensor with one element, not {found}")
    return loss
