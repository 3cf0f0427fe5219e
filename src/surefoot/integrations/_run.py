"""One run of a framework's trainer: builds its guard, reports its batches, and keeps damage from being saved."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from surefoot._distributed.parallel import DataParallel
from surefoot._errors import TrainingDiverged
from surefoot._guard import attach
from surefoot._state.optimizer import state_tensors
from surefoot._tensors.losses import LossFunction
from surefoot._tensors.scan import all_tensors_finite, is_finite
from surefoot.integrations._attachment import Attachment

logger = logging.getLogger("surefoot")


class Totals(Protocol):
    """What a framework adds up for its logs. It is saved as a step begins, and restored if the step is skipped."""

    def save(self) -> None: ...
    def restore(self) -> None: ...


class GuardedRun:
    """The part that is the same in both frameworks."""

    def __init__(
        self,
        attachment: Attachment,
        model: nn.Module,
        wrapped: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        step: int,
        totals: Sequence[Totals],
        extra_state: Sequence[Any],
        is_resumed: bool = False,
        first_number: int = 0,
        tokenizer: Any = None,
        **parts: Any,
    ) -> None:
        """Guard a run that is about to take the given step. `parts` are its scheduler and scaler.

        `wrapped` is the model inside DDP, if any. Incidents use the names of the model that the user wrote.
        """
        self._attachment, self._totals = attachment, totals
        options = parts | {"process_group": DataParallel(wrapped).process_group} | attachment.options
        given = options["extra_state"] or ()
        options["extra_state"] = [*(given if isinstance(given, (list, tuple)) else [given]), *extra_state]
        guard, self._controller = attach(model, optimizers, **options)
        self._controller.run_started(step, wrapped, first_number=first_number, tokenizer=tokenizer)
        attachment.attach(guard, step, is_first_rank=self._controller.components.ranks.leads)
        # A second fit carries the guard's state on, and is meant to have new optimizers.
        self._controller.components.resumed_at = step if is_resumed else None
        buffers = self._controller.components.model.named_buffers()
        self._finite_buffers = {name for name, buffer in buffers if is_lazy(buffer) or is_finite(buffer)}

    def end_batch(self) -> None:
        self._end(self._controller.batches.ended)

    def end_epoch(self) -> None:
        self._end(self._controller.batches.data_ended)

    def fail(self, error: BaseException) -> None:
        self._controller.errors.ends_run(error)
        if isinstance(error, TrainingDiverged) and self._attachment.checkpoints.last_good:
            error.args = (f"{error}\n  {self._attachment.checkpoints.advice()}",)

    def _begin_batch(self, batch: Any, loss_fn: LossFunction | None, divisors: tuple[int, ...] = ()) -> None:
        continues = self._controller.in_step
        self._controller.batches.started(batch, loss_fn, divisors)
        for totals in () if continues else self._totals:
            totals.save()

    def _end(self, event: Callable[[], None]) -> None:
        """Report the end of a batch or of the data. A stop is raised."""
        controller = self._controller
        was_in_step = controller.in_step
        event()
        ended = was_in_step and not controller.in_step
        for totals in self._totals if ended and controller.skipped else ():
            totals.restore()
        controller.state.raise_if_stopped()
        if ended:
            self._step_ended()

    def _step_ended(self) -> None:
        """Log the step, in a framework that leaves this to the callback."""

    def _detach(self, step: int) -> None:
        self._attachment.detach(step, may_stop=self._controller.actions.lost_run is None)

    def _metrics(self) -> dict[str, float]:
        """Return the counts and the learning rate that was really used, under the names that they are logged by."""
        values = {**self._controller.state.log.counts, "learning_rate": self._controller.learning_rate}
        return {f"surefoot/{name}": value for name, value in values.items() if value is not None}

    def _finds_damage(self, *, together: bool, with_optimizers: bool = True) -> bool:
        """Scan the trained parameters, the optimizer state, and the buffers that were finite when the run began.

        With `together`, all ranks must call it and get one answer, so that none is left waiting for a save.
        """
        run = self._controller.components
        tensors = run.masks.without([p for p in run.named_parameters().values() if p.requires_grad])
        tensors += run.working_copies().values()
        tensors += [buffer for name, buffer in run.model.named_buffers() if name in self._finite_buffers]
        if with_optimizers:
            tensors += [tensor for optimizer in run.optimizers for tensor in state_tensors(optimizer)]
        damaged = not all_tensors_finite([tensor for tensor in tensors if not is_lazy(tensor)])
        return any(run.ranks.gather(damaged).values()) if together else damaged

    def _refuse_damage(self, *, together: bool, with_optimizers: bool = True) -> bool:
        """Raise in place of saving, since a damaged checkpoint could replace the last good one.

        Where a run must not end its script, only say so and return True: the script may load the file.
        """
        if not self._finds_damage(together=together, with_optimizers=with_optimizers):
            return False
        if self._controller.actions.lost_run is None:
            incidents = self._controller.state.log.incidents
            raise TrainingDiverged(
                "Nothing was saved: the model or its optimizer holds NaN or infinity. "
                "Resume from an earlier checkpoint.",
                incidents[-1] if incidents else None,
            )
        logger.warning("The model that is being saved, or its optimizer, holds NaN or infinity.")
        return True
