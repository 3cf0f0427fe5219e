"""The arithmetic of a step: forward, backward and the update, with the hooks that lie between them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from surefoot._errors import TrainingDiverged
from surefoot._tensors.trees import children, map_tensors, rebuild
from surefoot._trainer.hooks import Hooks
from surefoot.callbacks import State
from surefoot.callbacks._decorated import required_arguments

logger = logging.getLogger("surefoot")

_TRAINING_HOOKS = ("on_sample", "on_forward", "on_criterion")
_VALIDATION_HOOKS = tuple(f"{hook}_validation" for hook in _TRAINING_HOOKS)


class Step:
    """Computes steps on the state."""

    def __init__(
        self,
        state: State,
        hooks: Hooks,
        *,
        autocast: torch.dtype | None,
        clip_norm: float | None,
        clip_value: float | None,
    ) -> None:
        self._state, self._fire = state, hooks.fire_in_step
        self._autocast = partial(torch.autocast, state.device.type, autocast) if autocast else nullcontext
        self._clip_norm, self._clip_value = clip_norm, clip_value
        self._criterion_takes_state = required_arguments(state.criterion) == ["state"]
        self.needs_closure = "closure" in required_arguments(state.optimizer.step)

    def forward(self, batch: Any, *, opens_window: bool = False) -> Tensor:
        """Compute the batch's prediction and loss."""
        state = self._state
        on_sample, on_forward, on_criterion = _TRAINING_HOOKS if state.phase == "train" else _VALIDATION_HOOKS
        state.batch = state.last_batch = batch
        state.y_pred = state.loss = None
        self._fire(on_sample)
        if opens_window:  # after on_sample, where a callback may run a backward pass of its own
            self._zero_grad()
        with self._autocast():
            state.y_pred = _predict(state)
            self._fire(on_forward)
            arguments = (state,) if self._criterion_takes_state else (state.y_pred, state.y_true)
            state.loss = state.criterion(*arguments)
            self._fire(on_criterion)
        if not isinstance(state.loss, Tensor) or state.loss.numel() != 1:
            found = f"shape {list(state.loss.shape)}" if isinstance(state.loss, Tensor) else type(state.loss).__name__
            raise ValueError(f"The loss must be a tensor of one element, but it is of {found}.")
        return state.loss

    def backward(self, window: int, *, closes_window: bool) -> None:
        """Add the loss's share of a window of that many batches to the gradients."""
        state = self._state
        if state.guard is not None:
            state.guard.observe(state.loss)
        loss = state.loss if window == 1 else state.loss / window
        (loss if state.scaler is None else state.scaler.scale(loss)).backward()
        if state.scaler is not None and closes_window:
            state.scaler.unscale_(state.optimizer)
        self._fire("on_backward")

    def update(self, *, withhold: bool = False) -> None:
        """Clip, then step the optimizer and the scheduler, and leave in `skipped` whether that was vetoed."""
        state = self._state
        if withhold:
            self._zero_grad()  # or the guard would take the step to be still accumulating
            if state.scaler is not None:
                state.scaler.update()
            return
        self._clip()
        overflowed = self._step_optimizer()
        state.skipped = state.guard is not None and state.guard.skipped
        per_step = state.scheduler is not None and not isinstance(state.scheduler, ReduceLROnPlateau)
        if per_step and not state.skipped and not overflowed:
            state.scheduler.step()

    def replay(self, batch: Any, index: int, window: int) -> None:
        """Compute a faulty batch again for the guard to trace. The guard withholds the update."""
        with _replaying(self._state, batch_index=index):
            try:
                self.forward(batch, opens_window=True)
                self.backward(window, closes_window=True)
                self.update()
            except TrainingDiverged:
                raise
            except Exception:
                logger.exception("The faulty batch could not be computed again, so its diagnosis is partial.")

    def loss_fn(self, model: nn.Module, batch: Any) -> Tensor:
        """Compute a batch's loss as the current phase does, and leave the state and the batch as they are."""
        with _replaying(self._state, model=model):
            return self.forward(map_tensors(torch.clone, batch))

    def _zero_grad(self) -> None:
        optimizer = self._state.optimizer
        if type(optimizer).zero_grad is not Optimizer.zero_grad:
            optimizer.zero_grad()
            return
        # All that torch's own does, without the profiler range that is nearly all of its cost.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _clip(self) -> None:
        if self._clip_norm is None and self._clip_value is None:
            return
        parameters = [p for group in self._state.optimizer.param_groups for p in group["params"]]
        if self._clip_norm is not None:
            nn.utils.clip_grad_norm_(parameters, self._clip_norm)
        if self._clip_value is not None:
            nn.utils.clip_grad_value_(parameters, self._clip_value)

    def _step_optimizer(self) -> bool:
        """Return whether the scaler dropped the update."""
        optimizer, scaler = self._state.optimizer, self._state.scaler
        if scaler is None:
            optimizer.step(self._closure) if self.needs_closure else optimizer.step()  # type: ignore[arg-type]
            return False
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale() < scale

    def _closure(self) -> Tensor:
        state = self._state
        self._zero_grad()
        loss = self.loss_fn(state.model, state.last_batch)
        loss.backward()
        self._clip()
        return loss


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch. An object with a `to` of its own, such as a `PackedSequence`, knows best how."""
    if isinstance(batch, Tensor):
        # A copy to the CPU that did not block could be read before it has arrived.
        return batch if batch.device == device else batch.to(device, non_blocking=batch.is_cpu)
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    pairs = children(batch)
    return batch if pairs is None else rebuild(batch, [(key, to_device(child, device)) for key, child in pairs])


@contextmanager
def _replaying(state: State, **changes: Any) -> Iterator[None]:
    saved = {name: state[name] for name in ("last_batch", "x", "y_true", "y_pred", "loss", "replaying", *changes)}
    state.update(changes, replaying=True)
    try:
        yield
    finally:
        state.update(saved)


def _predict(state: State) -> Any:
    if type(state.x) in (tuple, list):
        return state.model(*state.x)
    if state.y_true is None and isinstance(state.x, Mapping):
        return state.model(**state.x)
    return state.model(state.x)
