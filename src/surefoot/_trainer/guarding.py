"""The trainer's guard, which is attached to the model and the optimizer only while `fit` runs."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from surefoot._errors import TrainingDiverged
from surefoot._guard import Guard
from surefoot._incidents import Incident
from surefoot.callbacks import State

T = TypeVar("T")


class Guarding:
    """Gives each run a new guard, with the state of the last. With `options` of None there is no guard."""

    def __init__(self, state: State, options: dict[str, Any] | None) -> None:
        self._state, self._options = state, options
        self._latest: Guard | None = None
        self._stop: TrainingDiverged | None = None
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
        with closing(Guard(state.model, state.optimizer, **options)) as guard:
            if self._latest:
                guard.load_state_dict(self._latest.state_dict())
            state.guard = self._latest = guard
            try:
                yield
            finally:
                state.guard = None

    def watch(self, items: Iterator[T]) -> Iterator[T]:
        """Yield the items, and a faulty one twice. The guard's stop is held for `raise_if_stopped`."""
        guard = self._state.guard
        self._stop = None
        try:
            yield from guard.watch(items) if guard else items
        except TrainingDiverged as stop:
            self._stop = stop

    def raise_if_stopped(self) -> None:
        """Raise the guard's stop, unless a callback has answered the fault by stopping the run itself."""
        if self._stop and not (self._state.stop_training and self._state.skipped):
            raise self._stop

    def state_dict(self) -> dict[str, Any] | None:
        """Return the guard's state."""
        return self._latest.state_dict() if self._latest else None

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        """Take back a state, if both this run and the saved one are guarded."""
        if self._latest and saved:
            self._latest.load_state_dict(saved)
