"""The trainer's guard, which is attached to the model and the optimizer only while `fit` runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from surefoot._errors import TrainingDiverged
from surefoot._guard import Guard
from surefoot._incidents import Incident
from surefoot.callbacks import State

T = TypeVar("T")


class Guarding:
    """Gives each run a new guard, with the state of the last. Without options (None) there is no guard."""

    def __init__(self, state: State, options: dict[str, Any] | None) -> None:
        self._state, self._options = state, options
        self._saved: dict[str, Any] | None = None
        self._earlier: list[Incident] = []
        with self.attached():  # so that the guard refuses bad options now, and not in `fit`
            pass

    @property
    def incidents(self) -> list[Incident]:
        """The incidents of every run so far."""
        return [*self._earlier, *(self._state.guard.incidents if self._state.guard else ())]

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Keep a guard in the state for the length of the block."""
        state = self._state
        if self._options is None:
            yield
            return
        with Guard(
            state.model, state.optimizer, scheduler=state.scheduler, scaler=state.scaler, **self._options
        ) as guard:
            if self._saved is not None:
                guard.load_state_dict(self._saved)
            state.guard = guard
            try:
                yield
            finally:
                self._saved, self._earlier = guard.state_dict(), self.incidents
                state.guard = None

    def watch(self, items: Iterator[T]) -> Iterator[T]:
        """Yield the items, and a faulty one twice. Where a callback stops at a fault, nothing is raised."""
        state = self._state
        try:
            yield from items if state.guard is None else state.guard.watch(items)
        except TrainingDiverged:
            if not (state.stop_training and state.skipped):
                raise

    def state_dict(self) -> dict[str, Any] | None:
        """Return the guard's state."""
        return self._state.guard.state_dict() if self._state.guard else self._saved

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        """Keep a state for the next run's guard."""
        self._saved = saved
