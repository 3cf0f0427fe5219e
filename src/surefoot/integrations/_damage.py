"""The last look before a checkpoint is written, since a damaged one could replace the last good one."""

import logging

from torch.nn.parameter import is_lazy

from surefoot._errors import TrainingDiverged
from surefoot._guard import StepController
from surefoot._state.optimizer import state_tensors
from surefoot._tensors.scan import all_tensors_finite, is_finite

logger = logging.getLogger("surefoot")


class DamageCheck:
    """Scans a run's trained parameters, its optimizer state, and the buffers that were finite when it began."""

    def __init__(self, controller: StepController) -> None:
        self._run, self._actions = controller.components, controller.actions
        self._incidents = controller.state.log.incidents
        buffers = self._run.model.named_buffers()
        self._finite_buffers = {name for name, buffer in buffers if is_lazy(buffer) or is_finite(buffer)}

    def finds_damage(self, *, together: bool, with_optimizers: bool = True) -> bool:
        """With `together`, all ranks must call it and get one answer, so that none is left waiting for a save."""
        run = self._run
        tensors = run.masks.without([p for p in run.named_parameters().values() if p.requires_grad])
        tensors += run.working_copies().values()
        tensors += [buffer for name, buffer in run.model.named_buffers() if name in self._finite_buffers]
        if with_optimizers:
            tensors += [tensor for optimizer in run.optimizers for tensor in state_tensors(optimizer)]
        damaged = not all_tensors_finite([tensor for tensor in tensors if not is_lazy(tensor)])
        return any(run.ranks.gather(damaged).values()) if together else damaged

    def refuse_damage(self, *, together: bool, with_optimizers: bool = True) -> None:
        """Raise in place of saving. Where a run must not end its script, only say so: the script may load the file."""
        if not self.finds_damage(together=together, with_optimizers=with_optimizers):
            return
        if self._actions.lost_run is None:
            raise TrainingDiverged(
                "Nothing was saved: the model or its optimizer holds NaN or infinity. "
                "Resume from an earlier checkpoint.",
                self._incidents[-1] if self._incidents else None,
            )
        logger.warning("The model that is being saved, or its optimizer, holds NaN or infinity.")
