"""Translates the events of one call of `fit` for the engine."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from surefoot.integrations._attachment import Attachment
from surefoot.integrations._attributes import wrap
from surefoot.integrations._damage import DamageCheck
from surefoot.integrations.lightning._logs import LoggedValues, log_counts, logger_step
from surefoot.integrations.lightning._steps import muted, run_training_step


class GuardedFit:
    """Wraps three of the trainer's methods until `close`, where no hook of a callback comes at the right time."""

    def __init__(self, trainer: Trainer, attachment: Attachment) -> None:
        self._trainer, self._module, self._attachment = trainer, trainer.lightning_module, attachment
        self._parts = optimizers, schedulers = _parts_of(trainer)
        attachment.attach(
            self._module,
            trainer.model or self._module,
            optimizers,
            step=logger_step(trainer),
            scheduler=schedulers,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
        )
        self._engine = attachment.engine
        self._damage = DamageCheck(self._engine)
        self._logged = LoggedValues(trainer)
        self._counts = attachment.counts()
        self._wrapped = ExitStack()
        self._wrapped.callback(wrap(trainer.strategy, "backward", self._backward))
        self._wrapped.callback(wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", self._schedule))
        self._allow_saving = wrap(trainer, "save_checkpoint", self._save)
        self._together = True

    def is_outdated(self) -> bool:
        """Return whether an optimizer or a scheduler has been replaced, as weight averaging does in mid-run."""
        return self._parts != _parts_of(self._trainer)

    def begin_batch(self, batch: Any, batch_idx: int) -> None:
        if self._attachment.begin(batch, lambda again: self._replay(again, batch_idx)):
            self._logged.save()

    def end_epoch(self) -> None:
        self._conclude(explain=self._engine.finish())

    def close(self, *, together: bool) -> bool:
        """Return whether the model is damaged, in which case the trainer goes on refusing to save it."""
        self._wrapped.close()
        self._engine.close()
        self._log_counts(due=False)
        self._attachment.detach(logger_step(self._trainer))
        self._together = together
        if not (damaged := self._damage.finds_damage(together=together)):
            self._allow_saving()
        return damaged

    def _conclude(self, *, explain: bool) -> None:
        """Act on the step if it is over, and take what it logged out of the averages if it was dropped."""
        if explain:
            with muted(self._trainer):
                self._attachment.explain(whole_step=not self._module.automatic_optimization)
        if self._attachment.step_is_over():
            if self._engine.skipped:
                self._logged.restore()
            self._engine.conclude()
            self._log_counts(due=self._trainer._logger_connector.should_update_logs)

    def _replay(self, batch: Any, batch_idx: int) -> Tensor:
        with self._trainer.precision_plugin.train_step_context():
            return run_training_step(self._module, batch, batch_idx)

    def _backward(self, backward: Callable[..., Tensor], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # `on_before_backward` gets the loss only once a scaler has multiplied it.
        self._engine.observe("loss", loss.detach() * self._trainer.accumulate_grad_batches)
        return backward(loss, *args, **kwargs)

    def _schedule(self, update: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        """End the batch between the step's schedulers and the epoch's, which a skip must leave alone.

        `on_train_batch_end` comes after both, and other callbacks may get it first.
        """
        held = interval == "step" and self._engine.skipped
        if not held:
            update(interval, update_plateau_schedulers)
        if interval == "step" and not update_plateau_schedulers:
            self._conclude(explain=self._engine.end())
        if held:  # a scheduler that steps every so many batches has its turn now or never
            strategy, configs = self._trainer.strategy, self._trainer.lr_scheduler_configs
            strategy.lr_scheduler_configs = [config for config in configs if config.frequency > 1]
            try:
                update(interval, update_plateau_schedulers)
            finally:
                strategy.lr_scheduler_configs = configs

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # `on_save_checkpoint` comes after the state is read, and callbacks do not get it for weights alone.
        if self._trainer.lightning_module is self._module:
            if not self._engine.closed:
                self._engine.interrupt()
            self._damage.refuse_damage(together=self._together, with_optimizers=not self.is_outdated())
        save(*args, **kwargs)

    def _log_counts(self, *, due: bool) -> None:
        earlier, self._counts = self._counts, self._attachment.counts()
        if due or self._counts != earlier:
            log_counts(self._trainer, self._counts)


def _parts_of(trainer: Trainer) -> tuple[list[Any], list[Any]]:
    return list(trainer.optimizers), [config.scheduler for config in trainer.lr_scheduler_configs]
