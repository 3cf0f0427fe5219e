"""The trainer's guard, which is attached to the model and the optimizer only while `fit` runs."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from surefoot._guard import Guard, StepController, attach
from surefoot._incidents import Incident
from surefoot._tensors.losses import LossFunction
from surefoot.callbacks import State


class Guarding:
    """Gives each run a new guard, with the state of the last. With `options` of None there is no guard."""

    def __init__(self, state: State, options: dict[str, Any] | None) -> None:
        self._state, self._options = state, options
        self._latest: Guard | None = None
        self._controller: StepController | None = None
        with self.attached():  # so that the guard refuses bad options now, and not in `fit`
            pass

    @property
    def incidents(self) -> list[Incident]:
        """The incidents of every run so far."""
        return self._latest.incidents if self._latest else []

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Keep a guard in the state for the length of the block."""
        state = self._state
        if self._options is None:
            yield
            return
        options = {"scheduler": state.scheduler, "scaler": state.scaler, **self._options}
        guard, self._controller = attach(state.model, state.optimizer, **options)
        with closing(guard):
            if self._latest:
                guard.load_state_dict(self._latest.state_dict())
            state.guard = self._latest = guard
            try:
                yield
            except BaseException as error:
                self._controller.errors.ends_run(error)
                raise
            finally:
                state.guard = self._controller = None

    def batch_started(self, batch: Any, loss_fn: LossFunction) -> None:
        if self._controller:
            self._controller.batches.started(batch, loss_fn)

    def batch_ended(self, *, closes_window: bool) -> bool:
        """Return whether the guard wants to stop. `raise_if_stopped` does that, after the callbacks have had a say."""
        if self._controller is None:
            return False
        self._controller.batches.ended()
        if closes_window:
            self._controller.batches.data_ended()
        return self._controller.state.stop is not None

    def raise_if_stopped(self) -> None:
        """Raise the guard's stop, unless a callback has answered the fault by stopping the run itself."""
        if self._controller and not (self._state.stop_training and self._state.skipped):
            self._controller.state.raise_if_stopped()

    def state_dict(self) -> dict[str, Any] | None:
        return self._latest.state_dict() if self._latest else None

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        """Take back a state, if both this run and the saved one are guarded."""
        if self._latest and saved:
            self._latest.load_state_dict(saved)
