"""Moves the schedulers forward again after a rollback, so that a run of a fixed length still ends its schedule."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

from surefoot._state.components import TrainingComponents
from surefoot._tensors.trees import leaves

_WAITING_STEPS = 10


class ScheduleCatchUp:
    """Makes up the steps that rollbacks took from the schedulers.

    It waits until the scheduled learning rate has not risen for some steps, so that no warm-up is cut short.
    """

    def __init__(self, components: TrainingComponents) -> None:
        self._components = components
        #: For each scheduler, the steps that it has yet to make up.
        self._behind: list[int] = []
        #: The learning rate of the last step, and the steps since it rose.
        self._lr, self._waited = 0.0, 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count the steps by which the block rewinds the schedulers."""
        before = self._positions()
        yield
        counts = zip_longest(self._behind, before, self._positions(), fillvalue=0)
        self._behind = [behind + earlier - now for behind, earlier, now in counts]
        self._lr, self._waited = 0.0, 0

    def before_step(self) -> None:
        if not any(self._behind):
            return
        lr = float(self._components.optimizers[0].param_groups[0]["lr"])
        self._lr, self._waited = lr, 0 if lr > self._lr else self._waited + 1
        if self._waited < _WAITING_STEPS:
            return
        behind, self._behind = self._behind, []
        for scheduler, count in zip(map(_unwrapped, self._components.schedulers), behind, strict=False):
            if isinstance(end := getattr(scheduler, "total_steps", None), int):  # OneCycleLR raises beyond its end
                count = min(count, end - 1 - _position(scheduler))
            for _ in range(count):
                scheduler.step()

    def _positions(self) -> list[int]:
        return [_position(_unwrapped(scheduler)) for scheduler in self._components.schedulers]

    def state_dict(self) -> dict[str, Any]:
        return {"behind": list(self._behind), "lr": self._lr, "waited": self._waited} if any(self._behind) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._behind, self._lr, self._waited = list(state.get("behind", ())), state.get("lr", 0), state.get("waited", 0)


def _position(scheduler: Any) -> int:
    """Return how often a scheduler has stepped, or 0 for one that is given a metric or the step number."""
    try:
        inspect.signature(scheduler.step).bind()
    except (AttributeError, TypeError):
        return 0
    # ChainedScheduler has no count of its own.
    counts = (count for path, count in leaves(scheduler.state_dict()) if path.endswith("last_epoch"))
    return int(getattr(scheduler, "last_epoch", next(counts, 0)))


def _unwrapped(scheduler: Any) -> Any:
    """Look through Accelerate's wrapper, whose `step` may step any number of times."""
    return scheduler.scheduler if hasattr(scheduler, "gradient_state") else scheduler
