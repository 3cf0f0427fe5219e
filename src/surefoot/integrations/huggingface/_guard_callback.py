"""The guard as a callback of the Hugging Face Trainer."""

from typing import Any

from transformers import TrainerCallback

from surefoot._guard import Guard
from surefoot._incidents import Incident
from surefoot.integrations._attachment import Attachment
from surefoot.integrations.huggingface._trainer import calling_trainer, refuse_unsupported
from surefoot.integrations.huggingface._training import GuardedTraining


class GuardCallback(TrainerCallback):
    """Guards `Trainer.train`. It takes the options of `Guard`, and finds the scheduler and the scaler itself.

    After each of the first few faults it calls `compute_loss` again, with logging muted, to explain it.
    """

    def __init__(self, **guard_options: Any) -> None:
        self._attachment = Attachment(guard_options)
        self._training: GuardedTraining | None = None

    @property
    def incidents(self) -> list[Incident]:
        """The incidents since `train` was last called, after those of the checkpoint that it resumed from."""
        return self._attachment.incidents

    @property
    def guard(self) -> Guard | None:
        """The guard while `train` runs, for `observe`, `replaying` and the like; otherwise None."""
        return self._attachment.guard

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        refuse_unsupported(calling_trainer(self))

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._close()
        trainer = calling_trainer(self)
        refuse_unsupported(trainer)
        self._training = GuardedTraining(trainer, self._attachment, on_exception=self._close)

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self._running().end_batch()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._running().end_step()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._running().end_epoch()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._close()

    def _running(self) -> GuardedTraining:
        if self._training is None:
            raise RuntimeError("GuardCallback must be among the Trainer's callbacks before train() is called")
        return self._training

    def _close(self) -> None:
        training, self._training = self._training, None
        if training:
            training.close()
