"""Checks the gradients at the end of training, validation or test."""

from surefoot._gradients import PhaseChecks
from surefoot.callbacks._callback import Callback
from surefoot.callbacks._state import State


class CheckGradients(PhaseChecks, Callback):
    """Runs `check_gradients` on the last batch of each phase in `modes`, and leaves the run as it was.

    `modes` are "train", "validation" and "test"; none given means all. The other options are those of
    `check_gradients`. The loss is the phase's own, with `add_to_loss`. `reports` lists each check's mode and
    report.
    """

    def on_end_training(self, state: State) -> None:
        # A run that resumes after an epoch's last batch has not loaded one.
        if state.last_batch is not None:
            self._check_batch(state.phase, state.model, state.last_batch, state.loss_fn)

    on_end_validation = on_end_training
