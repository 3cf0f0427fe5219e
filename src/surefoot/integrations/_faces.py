"""For a framework whose optimizers are not torch's: the face that the guard sees, and a run of such optimizers."""

from torch.optim import Optimizer

from surefoot._guard import StepController
from surefoot._patching import own_calls
from surefoot._step import MicroBatch
from surefoot._tensors.scan import all_tensors_finite
from surefoot.integrations._run import GuardedRun


class OptimizerFace(Optimizer):
    """Shows another optimizer's parameters, state and learning rate. Its `step` runs that optimizer."""

    def __init__(self) -> None:
        with own_calls:  # or `auto` would build a guard of its own for it
            super().__init__([{"params": []}], {"lr": 0.0})


class BatchwiseRun(GuardedRun):
    """A run whose framework reports a loss after each batch, so that it cannot wait for the end of the step."""

    @property
    def controller(self) -> StepController:
        return self._controller

    def close(self) -> None:
        self._detach(self._controller.state.counts["steps"])

    def _is_spoiled(self, micro_batch: MicroBatch) -> bool:
        """Return whether the batch that has just ended counts for nothing, or not as it ran."""
        controller = self._controller
        if controller.skipped or micro_batch.drop:
            return True
        # Gradients that are still accumulating are judged only at their update.
        is_open = controller.in_step and micro_batch.bad_value() is not None
        return is_open and not all_tensors_finite(controller.components.gradients())

    def _forbid_redo(self) -> None:
        """Have a fault at this update cost its step, since new gradients would lack what was done to these."""
        for micro_batch in self._controller.step.micro_batches:
            micro_batch.backward = None
