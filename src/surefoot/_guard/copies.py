"""Copies of an optimizer's and a scheduler's state that never alias it, and go back in place.

`Optimizer.load_state_dict` will not do: it adopts the tensors it is given and replaces the parameter groups.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot._guard.evidence import parameters_of
from surefoot._tensors.buffers import overwrite
from surefoot._tensors.layouts import local
from surefoot._tensors.trees import clone_tree, map_tensors


def copy_tree(tree: Any, device: str | None) -> Any:
    """Copy this rank's part of every tensor to the device, or within its own."""
    return map_tensors(lambda tensor: local(tensor).detach().to(device or tensor.device, copy=True), tree)


def optimizer_state(optimizer: Optimizer) -> dict[int, dict[str, Any]]:
    """Return the live state, by the position of each parameter."""
    parameters = enumerate(parameters_of(optimizer))
    return {index: optimizer.state[p] for index, p in parameters if p in optimizer.state}


def restore_optimizer_state(optimizer: Optimizer, saved: dict[int, dict[str, Any]]) -> None:
    groups = [group for group in optimizer.param_groups for _ in group["params"]]
    for index, (parameter, group) in enumerate(zip(parameters_of(optimizer), groups, strict=True)):
        live = optimizer.state.pop(parameter, {})
        if index not in saved:
            continue
        counts_on_device = group.get("fused") or group.get("capturable")
        optimizer.state[parameter] = {
            key: _restored(value, live.get(key), None if key == "step" and not counts_on_device else parameter)
            for key, value in saved[index].items()
        }


def _restored(saved: Any, live: Any, parameter: Tensor | None) -> Any:
    """Return saved values in the live tensor if there is one, and otherwise laid out as `parameter` is."""
    if isinstance(saved, Tensor):
        if live is None and parameter is not None and not saved.is_sparse and saved.shape == local(parameter).shape:
            live = torch.empty_like(parameter, dtype=saved.dtype)
        if isinstance(live, Tensor) and live.dtype == saved.dtype:
            overwrite(live, saved)
            return live
    return copy_tree(saved, None if parameter is None else str(parameter.device))


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return a copy of each parameter group's learning rate and other settings."""
    return [
        {key: value.clone() if isinstance(value, Tensor) else value for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]


def restore_group_settings(optimizer: Optimizer, saved: list[dict[str, Any]]) -> None:
    for group, settings in zip(optimizer.param_groups, saved, strict=False):  # groups may have been added
        for key, value in settings.items():
            group[key] = _restored(value, group.get(key), None)


class SavedUpdate:
    """An optimizer's parameters and state from before an update."""

    def __init__(self, optimizer: Optimizer, device: str | None) -> None:
        self._optimizer = optimizer
        self._parameters = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        self._values = copy_tree(self._parameters, device)
        self._state = copy_tree(optimizer_state(optimizer), device)

    def restore(self) -> None:
        for parameter, values in zip(self._parameters, self._values, strict=True):
            overwrite(parameter, values)
        restore_optimizer_state(self._optimizer, self._state)


def restore_schedulers(schedulers: list[Any], saved: list[dict[str, Any]]) -> None:
    for scheduler, state in zip(schedulers, saved, strict=True):
        scheduler.load_state_dict(clone_tree(state))
