"""Everything that it takes to undo a step."""

from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot._state.components import TrainingComponents
from surefoot._state.optimizer import SavedUpdate, group_settings, restore_group_settings, restore_schedulers
from surefoot._state.rng import RNGState
from surefoot._tensors.trees import clone_tree


class StepBackup:
    """The state at the start of a step. Parameters are not copied unless `save_update` asks for it.

    Each restore can be repeated, so one that Ctrl-C cuts short is simply done again.
    """

    def __init__(self, components: TrainingComponents) -> None:
        self._components = components
        self._updates: dict[ref[Optimizer], SavedUpdate] = {}
        self._schedulers: list[dict[str, Any]] = []
        self._settings: list[list[dict[str, Any]]] = []
        self._scaler: dict[str, Any] | None = None
        #: The type of each gradient that has been dropped in this step, by its parameter's id.
        self._dropped: dict[int, torch.dtype] = {}
        #: The parameters whose static gradients are hidden from the running optimizer, with those gradients.
        self._withheld: list[tuple[Tensor, Tensor]] = []
        #: Whether the buffers were saved just before the step's first forward pass, and not some time earlier.
        self.is_exact = False
        #: The RNG state to go back to, if that is safe.
        self.rng_state: RNGState | None = None
        components.buffers.save()

    def save(self, *, exact: bool) -> None:
        """Make this the point to return to."""
        components = self._components
        self.is_exact, self._scaler = exact, None
        self._updates.clear()
        components.buffers.save()
        if components.were_schedulers_given:
            self._schedulers = [clone_tree(scheduler.state_dict()) for scheduler in components.given_schedulers]
            self._settings = [group_settings(optimizer) for optimizer in components.optimizers]

    def save_after_rollback(self) -> None:
        """Make the restored state the point to return to, since the loop will yet step its scaler and schedulers."""
        self.save(exact=True)
        self.rng_state = RNGState.capture()
        self._scaler = self._components.scaler.state_dict() if self._components.scaler else None

    def release(self) -> None:
        """Let go of a step that is over."""
        self.is_exact, self._scaler, self.rng_state = False, None, None
        self._updates.clear()
        self._dropped.clear()

    def save_update(self, optimizer: Optimizer, device: str | None = None) -> None:
        if ref(optimizer) not in self._updates:
            self._updates[ref(optimizer)] = SavedUpdate(optimizer, device)

    def covers(self, optimizer: ref[Optimizer]) -> bool:
        return optimizer in self._updates

    def restore_model(self) -> None:
        """Put back the weights, the optimizer state and the buffers, and drop the gradients."""
        components = self._components
        if components.scaler and self._scaler is None:  # reading it syncs, so it waits for a fault
            self._scaler = components.scaler.state_dict()
        for reference, update in reversed(self._updates.items()):
            if (optimizer := reference()) is not None:
                update.restore(optimizer)
        self.restore_buffers()
        self._drop_gradients()
        components.parallel.forget_first_step()

    def restore_buffers(self) -> None:
        self._components.buffers.restore(nonfinite_only=not self.is_exact)

    def _drop_gradients(self) -> None:
        components = self._components
        for parameter in () if components.parallel.sharding.hides_gradients else components.parameters():
            if parameter.grad is not None and parameter.grad.layout is torch.strided:
                self._dropped[id(parameter)] = parameter.grad.dtype
        components.drop_gradients()

    def withhold_gradients(self) -> None:
        """Leave the optimizer nothing to apply, until `return_gradients`."""
        self._drop_gradients()
        for parameter in () if self._components.zero else self._components.parameters():
            if parameter.grad is not None:
                self._withheld.append((parameter, parameter.grad))
                parameter.grad = None

    def return_gradients(self) -> None:
        while self._withheld:
            parameter, gradient = self._withheld.pop()
            parameter.grad = gradient

    def leave_zero_gradients(self) -> None:
        """A loop may read its gradients after the update, as to log them, and would fail on None."""
        self.return_gradients()
        for parameter in self._components.parameters():
            if parameter.grad is None and (dtype := self._dropped.get(id(parameter))):
                parameter.grad = torch.zeros_like(parameter, dtype=dtype)

    def restore_scaler(self) -> None:
        if self._components.scaler and self._scaler:
            self._components.scaler.load_state_dict(self._scaler)

    def restore_all(self) -> None:
        """Put back the schedulers and the RNG state too, at the end of an iteration."""
        components = self._components
        self.restore_model()
        restore_schedulers(components.given_schedulers, self._schedulers)
        for optimizer, settings in zip(components.optimizers, self._settings, strict=False):
            restore_group_settings(optimizer, settings)
        if self.rng_state:
            self.rng_state.restore()
