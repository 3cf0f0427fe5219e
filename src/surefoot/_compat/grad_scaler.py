"""What a `GradScaler` has noted of an optimizer's gradients since its last `update`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer


def is_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    return scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.UNSCALED


@contextmanager
def before_step(scaler: Any, optimizer: Optimizer, *, was_unscaled: bool) -> Iterator[None]:
    """Allow another `scaler.step`, after one that found an overflow."""
    state = scaler._per_optimizer_states[id(optimizer)]
    state["stage"] = OptState.UNSCALED if was_unscaled else OptState.READY
    try:
        yield
    finally:
        state["stage"] = OptState.STEPPED


def check_again(scaler: Any, optimizer: Optimizer, *, unscale: bool) -> None:
    """Have it look at new, scaled gradients in place of those that it has seen."""
    state = scaler._per_optimizer_states[id(optimizer)]
    stage, state["stage"] = state["stage"], OptState.READY
    scaler.unscale_(optimizer) if unscale else scaler._check_inf_per_device(optimizer)
    state["stage"] = stage
    if (told := getattr(optimizer, "found_inf", None)) is not None:  # a fused optimizer has been given the answer
        told.fill_(any(found.item() for found in state["found_inf_per_device"].values()))
