"""Speaks up when a loop uses the guard in a way that leaves something unprotected."""

import logging

from torch.optim import Optimizer

logger = logging.getLogger("surefoot")

# Longer than any usual accumulation, and soon enough for a loop that never ends.
_PATIENCE_ITEMS = 200


class Reminders:
    """Gives each warning once."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.never_stepped = list(optimizers)
        self._items = 0
        self._given: set[str] = set()

    def count_item(self) -> None:
        self._items += 1
        if self._items == _PATIENCE_ITEMS:
            self.check_optimizers()

    def note_step(self, optimizer: Optimizer) -> None:
        if optimizer in self.never_stepped:
            self.never_stepped.remove(optimizer)

    def check_optimizers(self) -> None:
        if self._items and self.never_stepped:
            names = ", ".join(type(optimizer).__name__ for optimizer in self.never_stepped)
            self._warn(
                f"The guard has never seen its optimizer ({names}) step, so it is not protecting those updates. "
                "Give it the same optimizer object that the loop steps."
            )

    def observed_too_late(self) -> None:
        self._warn("With several ranks, what is observed after optimizer.step() is not checked. Observe it before.")

    def _warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            logger.warning(message)
