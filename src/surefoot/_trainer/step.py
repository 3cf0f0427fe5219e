"""The arithmetic of a step: forward, backward and the update, with the hooks that lie between them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot._guard import loops
from surefoot._tensors.trees import children, map_tensors, rebuild
from surefoot._trainer.hooks import Hooks
from surefoot.callbacks import State
from surefoot.callbacks._decorated import required_arguments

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
        self._state, self._hooks, self._fire = state, hooks, hooks.fire_in_step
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
            self._state.optimizer.zero_grad()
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
        loops.backward(loss, [state.optimizer], state.scaler, unscale=closes_window)
        self._fire("on_backward")

    def update(self, *, withhold: bool) -> None:
        """Clip, then step the optimizer and the scheduler, and leave in `skipped` whether that was vetoed."""
        state = self._state
        if withhold:
            self._state.optimizer.zero_grad()  # or the guard would take the step to be still accumulating
            if state.scaler is not None:
                state.scaler.update()
            return
        self._clip()
        closures = {state.optimizer: self._closure} if self.needs_closure else {}
        if loops.update([state.optimizer], state.scaler, closures, for_schedulers=state.scheduler is not None):
            loops.step_schedulers([] if state.guard and state.guard.skipped else [state.scheduler])
        state.skipped = state.guard is not None and state.guard.skipped

    def replay(self, index: int, model: nn.Module, batch: Any) -> Tensor:
        """Compute a batch's loss again for the guard, with the callbacks that have changed a step."""
        with _replaying(self._state, batch_index=index):
            loss = self.forward(batch)
            if not self._hooks.may_change_gradients():
                return loss
            loss.backward()
            self._fire("on_backward")
            return loss.detach()

    def loss_fn(self, model: nn.Module, batch: Any) -> Tensor:
        """Compute a batch's loss as the current phase does, and leave the state and the batch as they are."""
        with _replaying(self._state, model=model):
            return self.forward(map_tensors(torch.clone, batch))

    def _clip(self) -> None:
        loops.clip([self._state.optimizer], self._clip_norm, self._clip_value)

    def _closure(self) -> Tensor:
        state = self._state
        self._state.optimizer.zero_grad()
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
