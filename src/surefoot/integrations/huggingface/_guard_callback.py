"""The guard as a callback of the Hugging Face Trainer."""

from typing import Any

from transformers import TrainerCallback

from surefoot.integrations._callback import BaseGuardCallback
from surefoot.integrations.huggingface._trainer import calling_trainer, refuse_unsupported
from surefoot.integrations.huggingface._training import GuardedTraining


class GuardCallback(BaseGuardCallback, TrainerCallback):
    """Guards `Trainer.train`. It takes the options of `Guard`, and finds the scheduler and the scaler itself.

    To explain a fault it calls `compute_loss` again, with logging muted. Messages count steps from 1, as the
    Trainer's logs do; `Incident.step` counts from 0.
    """

    _training: GuardedTraining | None = None

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        refuse_unsupported(calling_trainer(self))

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._close()
        trainer = calling_trainer(self)
        refuse_unsupported(trainer)
        self._training = GuardedTraining(trainer, self._attachment, on_exception=self._close)

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self._running().end_batch()

    on_step_end = on_substep_end

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._running().end_epoch()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._close()
        self._attachment.refuse_empty_run()

    def _running(self) -> GuardedTraining:
        if self._training is None:
            raise RuntimeError("GuardCallback must be among the Trainer's callbacks before train() is called")
        return self._training

    def _close(self) -> None:
        training, self._training = self._training, None
        if training:
            training.close()
