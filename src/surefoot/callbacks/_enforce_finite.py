"""Raises at the first NaN or infinity in chosen parts of the state or the model."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from surefoot._errors import NonFiniteError
from surefoot._tensors.finite import all_finite, enforce_finite
from surefoot._tensors.trees import join, leaves
from surefoot.callbacks._callback import Callback
from surefoot.callbacks._state import State, place

_STEP_VALUES = ("x", "y_true", "y_pred", "loss")


class EnforceFinite(Callback):
    """Raises `NonFiniteError`, with a table of the step's tensors, as soon as a chosen value is not finite.

    `keys` index the state. `modules` are modules of the model or their names: their outputs are checked,
    and, if `gradients`, the gradients of those outputs and of their parameters. With neither, it checks
    `x`, `y_true`, `y_pred` and `loss`. Each check syncs the device. Under a `GradScaler`, whose overflows
    are routine, gradients are not checked.
    """

    def __init__(self, *keys: Any, modules: Iterable[str | nn.Module] = (), gradients: bool = True) -> None:
        if any(isinstance(key, (list, tuple, set, nn.Module)) for key in keys):
            raise TypeError("Give each key as an argument of its own: EnforceFinite('loss', modules=[...]).")
        self._chosen = [modules] if isinstance(modules, (str, nn.Module)) else list(modules)
        self._keys = keys if keys or self._chosen else _STEP_VALUES
        self._gradients = gradients
        self._modules: dict[str, nn.Module] = {}
        self._handles: list[RemovableHandle] = []

    def on_init(self, state: State) -> None:
        self._modules = dict(_find(state.model, chosen) for chosen in self._chosen)

    def on_start(self, state: State) -> None:
        self._handles = [
            module.register_forward_hook(partial(self._check_output, state, name))
            for name, module in self._modules.items()
        ]

    def on_sample(self, state: State) -> None:
        self._check_keys(state, "x", "y_true")

    def on_forward(self, state: State) -> None:
        self._check_keys(state, "y_pred")

    def on_criterion(self, state: State) -> None:
        self._check_keys(state, "loss")

    on_sample_validation, on_forward_validation, on_criterion_validation = on_sample, on_forward, on_criterion

    def on_backward(self, state: State) -> None:
        self._check_keys(state, "loss")  # again, because a later callback may have added to it
        if self._checks_gradients(state):
            for name, module in self._modules.items():
                _check(state, _gradients(module, name))

    def on_step_training(self, state: State) -> None:
        _check(state, {str(key): state.get(key) for key in self._keys if key not in _STEP_VALUES})

    def on_step_validation(self, state: State) -> None:
        self._check_keys(state, "loss")
        self.on_step_training(state)

    def on_end_training(self, state: State) -> None:
        if missing := [key for key in self._keys if key not in state]:
            known = ", ".join(map(str, state))
            raise ValueError(f"EnforceFinite found no {missing[0]!r} in the state, which holds: {known}.")

    def on_end(self, state: State) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _check_keys(self, state: State, *ready: str) -> None:
        _check(state, {key: state[key] for key in ready if key in self._keys})

    def _checks_gradients(self, state: State) -> bool:
        return self._gradients and state.scaler is None

    def _check_output(self, state: State, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if state.replaying:
            return
        label = join(name, "output")
        _check(state, {label: output})
        if self._checks_gradients(state):
            # Hooks on the tensors, since a module's backward hook forbids in-place operations after it.
            for path, leaf in leaves(output, label):
                if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(partial(_check_gradient, state, path))


def _find(model: nn.Module, chosen: str | nn.Module) -> tuple[str, nn.Module]:
    named = dict(model.named_modules(remove_duplicate=False))
    for name, module in named.items():
        if chosen is module or chosen == name:
            return name, module
    known = ", ".join(map(repr, list(named)[:30])) + (", ..." if len(named) > 30 else "")
    raise ValueError(f"EnforceFinite found no module {chosen!r} in the model, which has: {known}.")


def _gradients(module: nn.Module, name: str = "") -> dict[str, torch.Tensor]:
    return {f"{path}.grad": p.grad for path, p in nn.Module.named_parameters(module, name) if p.grad is not None}


def _check_gradient(state: State, path: str, gradient: torch.Tensor) -> None:
    _check(state, {f"{path}.grad": gradient})


def _check(state: State, values: dict[str, Any]) -> None:
    if not values or all_finite(values):
        return
    workspace = {
        **{key: state[key] for key in _STEP_VALUES},
        **values,
        **dict(state.model.named_parameters()),
        **dict(state.model.named_buffers()),
        **_gradients(state.model),
    }
    try:
        enforce_finite(values, workspace=workspace)
    except NonFiniteError as error:
        error.args = (f"In {place(state)}: {error}",)
        raise
