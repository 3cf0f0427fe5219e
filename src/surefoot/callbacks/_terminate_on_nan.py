"""Ends a run when a metric is NaN or infinite."""

import logging
import math
from dataclasses import dataclass, field

from surefoot._records.text import printable
from surefoot._state.buffers import SavedBuffers
from surefoot._tensors.finite import all_finite
from surefoot.callbacks._callback import Callback
from surefoot.callbacks._state import State, place

logger = logging.getLogger("surefoot")


@dataclass(eq=False)
class TerminateOnNaN(Callback):
    """Stops the run, without an exception, when the named entry of `state.metrics` is NaN or infinite.

    It checks after each training step, validation step and epoch, and passes over None. `loss` and
    `running_loss` are checked before the update, so the model keeps its last good weights and buffers.
    """

    monitor: str = "running_loss"
    #: The message with which it stopped the latest run, or None.
    reason: str | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.monitor, str):
            raise TypeError(f"monitor must be the name of a metric, not {self.monitor!r}.")
        self._watches_loss = self.monitor in ("loss", "running_loss")
        self._names: set[str] = set()
        self._buffers: SavedBuffers | None = None
        self._saved_step: int | None = None

    def on_start(self, state: State) -> None:
        self.reason = self._saved_step = None
        if self._watches_loss and state.guard is None:  # a guard puts the buffers back itself
            self._buffers = SavedBuffers(state.model)

    def on_sample(self, state: State) -> None:
        if self._buffers is not None and state.step != self._saved_step:  # once for a whole window
            self._buffers.save()
            self._saved_step = state.step

    def on_backward(self, state: State) -> None:
        # Not in on_criterion, where a later callback may still add to the loss.
        if self._watches_loss and not math.isfinite(loss := state.loss.item()):
            state.skipped = True
            self._stop(state, loss, f"in {place(state)}, before the update")

    def on_step_training(self, state: State) -> None:
        if self._buffers is not None and state.skipped and self.reason is not None:
            self._buffers.restore()
        self.on_step_validation(state)

    def on_step_validation(self, state: State) -> None:
        if self._is_bad(state):
            self._stop(state, state.metrics[self.monitor], f"after {place(state)}")

    def on_end_epoch(self, state: State) -> None:
        if self._is_bad(state):
            self._stop(state, state.metrics[self.monitor], f"at the end of epoch {state.epoch}")

    def on_checkpoint(self, state: State) -> None:
        self.on_end_epoch(state)  # a callback after this one may have added the metric

    def on_end(self, state: State) -> None:
        self._buffers = None
        if self._names and self.monitor not in self._names and not self._watches_loss:
            logger.warning(
                "TerminateOnNaN checked nothing: the metric %r never appeared. The metrics are: %s.",
                self.monitor,
                printable(", ".join(sorted(map(str, self._names)))),
            )

    def _is_bad(self, state: State) -> bool:
        if self.monitor not in self._names:
            self._names.update(state.metrics)
        value = state.metrics.get(self.monitor)
        return not (math.isfinite(value) if isinstance(value, float) else all_finite(value))

    def _stop(self, state: State, value: object, when: str) -> None:
        state.stop_training = True
        if self.reason is None:
            shown = ("NaN" if math.isnan(value) else value) if isinstance(value, float) else "not finite"
            self.reason = f"TerminateOnNaN stopped the run: {printable(self.monitor)} is {shown} {when}."
            logger.warning("%s", self.reason)
