"""Warns when a loop uses the guard in a way that leaves something unprotected."""

import logging

from surefoot._options import Options
from surefoot._state.components import TrainingComponents
from surefoot._step import StepState

logger = logging.getLogger("surefoot")

# Longer than any usual gradient accumulation, and soon enough for a loop that never ends.
_PATIENCE_BACKWARD_PASSES = 200
_PATIENCE_STEPS = 20


class UsageWarnings:
    """Gives each warning once."""

    def __init__(self, components: TrainingComponents, options: Options) -> None:
        self.never_stepped = [type(optimizer).__name__ for optimizer in components.optimizers]
        #: How many updates have gone by without a loss, while a policy depends on one and none has been seen.
        self.without_loss = 0 if options.on_divergence in ("stop", "rollback") else None
        self._backward_passes = 0
        self._given: set[str] = set()

    def note_backward_pass(self) -> None:
        self._backward_passes += 1
        if self._backward_passes == _PATIENCE_BACKWARD_PASSES:
            self.check_optimizers()

    def check_optimizers(self) -> None:
        if self._backward_passes and self.never_stepped:
            names = ", ".join(self.never_stepped)
            self._warn(
                f"The guard has never seen its optimizer ({names}) step, so it is not protecting those updates. "
                "Give it the same optimizer object that the loop steps."
            )

    def note_update(self, step: StepState) -> None:
        if self.without_loss is not None and step.metrics:
            self.without_loss = self.without_loss + 1 if step.metrics.loss is None else None
            if self.without_loss == _PATIENCE_STEPS:
                self._warn("The guard has seen no loss, so on_divergence can do nothing. Call guard.observe(loss).")

    def observed_too_late(self) -> None:
        self._warn("With several ranks, what is observed after optimizer.step() is not checked. Observe it before.")

    def _warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            logger.warning(message)
