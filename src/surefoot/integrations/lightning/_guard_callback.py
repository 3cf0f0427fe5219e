"""The guard as a Lightning callback."""

import logging
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from surefoot._errors import TrainingDiverged
from surefoot._guard import Guard
from surefoot._incidents import Incident
from surefoot.integrations._attachment import Attachment
from surefoot.integrations._attributes import wrap
from surefoot.integrations.lightning._callback import Callback
from surefoot.integrations.lightning._fit import GuardedFit
from surefoot.integrations.lightning._steps import refuse_unsupported

logger = logging.getLogger("surefoot")


class GuardCallback(Callback):
    """Guards `Trainer.fit`. It takes the options of `Guard`, and finds the schedulers and the scaler itself.

    After each of the first few faults it calls `training_step` again, with logging muted, to explain it.
    """

    def __init__(self, **guard_options: Any) -> None:
        self._attachment = Attachment(guard_options)
        self._evaluating = False
        self._fit: GuardedFit | None = None

    @property
    def incidents(self) -> list[Incident]:
        """The incidents of the current or latest run, after those in the checkpoint that it resumed from."""
        return self._attachment.incidents

    @property
    def guard(self) -> Guard | None:
        """The guard while `fit` runs, for `observe`, `replaying` and the like; otherwise None."""
        return self._attachment.guard

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._evaluating = stage != "fit"
        if stage == "fit":
            refuse_unsupported(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._evaluating = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(together=True)
        self._fit = GuardedFit(trainer, self._attachment)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._fit is None or self._fit.is_outdated():
            self.on_train_start(trainer, pl_module)
        assert self._fit
        self._fit.begin_batch(batch, batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._attachment.engine.interrupt()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.end_epoch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(together=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._close(together=isinstance(exception, TrainingDiverged)):
            logger.error("The model is damaged, so the trainer will not save it.")
            for callback in trainer.checkpoint_callbacks:  # Lightning calls these after all others
                _pass_over_once(callback, "on_exception")

    def state_dict(self) -> dict[str, Any]:
        return self._attachment.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._evaluating:  # testing the best checkpoint must not wipe the incidents that came after it
            self._attachment.load_state_dict(state_dict)

    def _close(self, *, together: bool) -> bool:
        """Return whether the run has left the model damaged. `together` says that all ranks are here."""
        fit, self._fit = self._fit, None
        return fit is not None and fit.close(together=together)


def _pass_over_once(callback: object, hook: str) -> None:
    unwrap: Callable[[], None] = wrap(callback, hook, lambda *_: unwrap())
