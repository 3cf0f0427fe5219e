"""Checks of what a trainer is given, and the defaults that follow from it."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from surefoot.schedules._schedule import require_count, require_positive


def check_parts(model: object, optimizer: object, criterion: object, scheduler: Any) -> None:
    """Refuse parts of the wrong kind, and a scheduler that drives another optimizer."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    if not callable(criterion) or isinstance(criterion, type):
        raise TypeError(f"criterion must be a function or a module instance, not {criterion!r}.")
    if scheduler is not None and not hasattr(scheduler, "step"):
        raise TypeError(f"scheduler must be an LRScheduler. Wrap a schedule: Scheduler(optimizer, {scheduler!r}).")
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("The scheduler belongs to another optimizer.")


def check_numerics(autocast: object, accumulate: int, **clips: float | None) -> None:
    """Refuse a precision, a window or a clipping threshold that makes no sense."""
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise ValueError(f"autocast must be torch.bfloat16, torch.float16 or None, not {autocast!r}.")
    require_count("accumulate", accumulate)
    for name, threshold in clips.items():
        if threshold is not None:
            require_positive(name, threshold)


def check_guard(guard: object, guard_options: dict[str, Any]) -> None:
    """Refuse options that no guard would read."""
    if not isinstance(guard, bool):
        raise TypeError("guard must be True or False. The Trainer makes its own, from options such as on_fault.")
    if guard_options and not guard:
        raise TypeError(f"With guard=False, nothing takes these options: {', '.join(guard_options)}.")


def check_data(name: str, data: object, *, passes: int = 1) -> None:
    """Refuse data that cannot be gone through that many times."""
    if isinstance(data, torch.Tensor) or not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
        raise TypeError(f"{name} must be an iterable of batches, such as a DataLoader, not {type(data).__name__}.")
    if passes > 1 and isinstance(data, Iterator):
        raise ValueError(f"{name} is an iterator, which one epoch uses up. Pass a DataLoader or a list.")


def length(data: Any) -> int | None:
    """Return the number of batches, if the data knows it."""
    try:
        return len(data)
    except TypeError:  # a DataLoader has __len__ even where its dataset has none
        return None


def place_on(
    device: torch.device | str | None, model: nn.Module, optimizer: Optimizer, criterion: object
) -> torch.device:
    """Move the parts to the device, if one is given, and return the device that batches go to."""
    if device is not None:
        model.to(device)
        if isinstance(criterion, nn.Module):
            criterion.to(device)
        if optimizer.state:  # loading puts each state on its parameter's device
            optimizer.load_state_dict(optimizer.state_dict())
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors), torch.device(device or "cpu"))


def choose_scaler(
    scaler: torch.amp.GradScaler | None, autocast: torch.dtype | None, device: torch.device
) -> torch.amp.GradScaler | None:
    """Return the scaler if it is enabled. Float16 gets one by default, or small gradients would vanish."""
    if scaler is None and autocast is torch.float16:
        scaler = torch.amp.GradScaler(device.type)
    return scaler if scaler is not None and scaler.is_enabled() else None
