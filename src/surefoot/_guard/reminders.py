"""Speaks up when a loop uses the guard in a way that leaves something unprotected."""

import logging
import math

from torch.optim import Optimizer

from surefoot._guard.options import Options
from surefoot._guard.run import Run
from surefoot._guard.window import Window

logger = logging.getLogger("surefoot")

# Longer than any usual accumulation, and soon enough for a loop that never ends.
_PATIENCE_ITEMS = 200
_PATIENCE_STEPS = 20


class Reminders:
    """Gives each warning once."""

    def __init__(self, run: Run, options: Options) -> None:
        self._run = run
        self.never_stepped = list(run.optimizers)
        #: How many updates have gone by without a loss, while a policy depends on one and none has been seen.
        self._without_loss = 0 if options.on_divergence in ("stop", "rollback") else None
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

    def note_update(self, window: Window) -> None:
        if self._without_loss is not None and window.reading:
            self._without_loss = self._without_loss + 1 if window.reading.loss is None else None
            if self._without_loss == _PATIENCE_STEPS:
                self._warn("The guard has seen no loss, so on_divergence can do nothing. Call guard.observe(loss).")

    def note_fault(self, window: Window, *, in_a_row: bool, lr_scale: float) -> None:
        """Look at a faulty iteration that has run to its end."""
        group = self._run.optimizers[0].param_groups[0]
        rate = window.reading and window.reading.lr
        scheduled = "initial_lr" in group and not self._run.schedulers and lr_scale == 1
        if scheduled and rate and not math.isclose(rate, group["lr"], rel_tol=1e-6):
            self._warn(
                "A scheduler that the guard was not given has stepped in a skipped iteration, and steps again in a "
                "repeat, so it will run ahead. Pass it to the guard as scheduler=."
            )
        if in_a_row and all(item.batch and not item.batch.size() for item in window.items):
            self._warn(
                "If the loop's body draws its own batches, it is drawing the same bad one again, because a skip "
                "restores the random generators. Watch the batches: for batch in guard.watch(iter(get_batch, None))."
            )

    def observed_too_late(self) -> None:
        self._warn("With several ranks, what is observed after optimizer.step() is not checked. Observe it before.")

    def _warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            logger.warning(message)
