"""The gradient check as a Lightning callback."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from surefoot._distributed.parallel import DataParallel
from surefoot.integrations._checks import BatchChecks
from surefoot.integrations.lightning._callback import Callback
from surefoot.integrations.lightning._steps import muted, run_training_step


class CheckGradients(BatchChecks, Callback):
    """Runs `check_gradients` on the last batch of each phase in `modes`, and leaves the run as it was.

    `modes` are "train", "validation" and "test"; none given means all. The loss is that of `training_step`
    in every phase, or `loss_fn(module, batch)`. The other options are those of `check_gradients`. `reports`
    lists each check's mode and report.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.loss_fn is None and not pl_module.automatic_optimization:
            raise ValueError(
                "With manual optimization training_step updates the model, so its gradients cannot be checked. "
                "Give CheckGradients a loss_fn(module, batch)."
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._keep("train", batch)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            self._keep("test" if trainer.testing else "validation", batch)

    on_test_batch_start = on_validation_batch_start

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_phase("train", trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_phase("validation", trainer)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_phase("test", trainer)

    def _check_phase(self, mode: str, trainer: Trainer) -> None:
        if mode in self._batches:
            with muted(trainer), DataParallel(trainer.model or trainer.lightning_module).isolated():
                self._check_kept(mode, trainer.lightning_module, _training_loss)


def _training_loss(module: LightningModule, batch: Any) -> Tensor:
    return run_training_step(module, batch, 0)
