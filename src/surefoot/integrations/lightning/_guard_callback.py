"""The guard as a Lightning callback."""

import logging
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from surefoot._data import RowTracker
from surefoot._errors import TrainingDiverged
from surefoot._patching import wrap
from surefoot.integrations._callback import BaseGuardCallback
from surefoot.integrations.lightning._callback import Callback
from surefoot.integrations.lightning._fit import GuardedFit
from surefoot.integrations.lightning._saved_config import hide_notify
from surefoot.integrations.lightning._steps import refuse_unsupported

logger = logging.getLogger("surefoot")


class GuardCallback(BaseGuardCallback, Callback):
    """Guards `Trainer.fit`. It takes the options of `Guard`, and finds the schedulers and the scaler itself.

    To explain a fault it calls `training_step` again, with logging muted.
    """

    _evaluating = _is_resumed = False
    _fit: GuardedFit | None = None
    _early_rows: RowTracker | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._evaluating = stage != "fit"
        hide_notify(trainer, self._attachment.options["notify"])
        if stage == "fit":
            refuse_unsupported(trainer)
            self._early_rows = RowTracker()  # workers are asked for batches before the guard is made

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._evaluating, self._early_rows = False, None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(together=True)
        self._fit = GuardedFit(trainer, self._attachment, resumed_from=trainer.ckpt_path if self._is_resumed else None)
        self._early_rows, self._is_resumed = None, False

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._fit is None or self._fit.is_outdated():
            self.on_train_start(trainer, pl_module)
        assert self._fit
        self._fit.begin_batch(batch, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if self._fit:
            self._fit.end_batch()  # as a rule it has ended already, before the epoch's schedulers

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._fit:
            self._fit.end_validation_batch(outputs, batch, batch_idx, dataloader_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.begin_validation()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.end_epoch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._close(together=True)
            self._attachment.refuse_empty_run()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._early_rows = None
        if self._fit:
            self._fit.fail(exception)
        if self._close(together=isinstance(exception, TrainingDiverged)):
            logger.error("The model is damaged, so the trainer will not save it.")
            for callback in trainer.checkpoint_callbacks:  # Lightning calls these after all others
                _pass_over_once(callback, "on_exception")

    def state_dict(self) -> dict[str, Any]:
        return self._attachment.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._evaluating:  # testing the best checkpoint must not wipe the incidents that came after it
            self._attachment.load_state_dict(state_dict)
            self._is_resumed = True

    def _close(self, *, together: bool) -> bool:
        """Return whether the run has left the model damaged. `together` says that all ranks are here."""
        fit, self._fit = self._fit, None
        return fit is not None and fit.close(together=together)


def _pass_over_once(callback: object, hook: str) -> None:
    unwrap: Callable[[], None] = wrap(callback, hook, lambda *_: unwrap())
