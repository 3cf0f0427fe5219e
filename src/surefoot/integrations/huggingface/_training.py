"""Translates the events of one call of `train` for the engine."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from surefoot._errors import TrainingDiverged
from surefoot.integrations._attachment import Attachment
from surefoot.integrations._attributes import wrap
from surefoot.integrations._damage import DamageCheck
from surefoot.integrations.huggingface._trainer import bare_optimizer, muted, training_loss

# The guard's key in the `stateful_callbacks` of trainer_state.json. As an `ExportableState` it would come back
# only on request, and then in a new callback, whose incidents the user cannot reach.
_STATE_KEY = "surefoot"


class GuardedTraining:
    """Wraps some of the trainer's methods until `close`, since its callbacks see no batch, loss or exception."""

    def __init__(self, trainer: Any, attachment: Attachment, on_exception: Callable[[], None]) -> None:
        self._trainer, self._attachment, self._on_exception = trainer, attachment, on_exception
        if saved := trainer.state.stateful_callbacks.get(_STATE_KEY):
            attachment.load_state_dict(saved)
        attachment.attach(
            trainer.model,
            trainer.model_wrapped,
            [bare_optimizer(trainer)],  # the Trainer counts micro-batches itself, so one can be repeated alone
            step=trainer.state.global_step,
            scheduler=trainer.lr_scheduler,
            scaler=trainer.accelerator.scaler,
        )
        self._engine = attachment.engine
        self._damage = DamageCheck(self._engine)
        self._loss_before_step = trainer._tr_loss.clone()
        self._wrapped = ExitStack()
        self._wrapped.callback(wrap(trainer, "_run_epoch", self._run_epoch))
        self._wrapped.callback(wrap(trainer, "training_step", self._training_step))
        self._wrapped.callback(wrap(trainer, "log", self._log))
        self._wrapped.callback(wrap(trainer, "_save_checkpoint", self._save_checkpoint))
        self._allow_saving = wrap(trainer, "save_model", self._save_model)

    def end_batch(self) -> None:
        self._conclude(explain=self._engine.end())

    def end_step(self) -> None:
        self.end_batch()
        if self._engine.skipped:  # the logged and the final loss are divided by the steps since these
            self._trainer._globalstep_last_logged += 1
            self._trainer._initial_global_step += 1

    def end_epoch(self) -> None:
        self._conclude(explain=self._engine.finish())

    def close(self) -> None:
        """Unwrap the trainer, except that it goes on refusing to save a model that is damaged."""
        self._wrapped.close()
        self._attachment.detach(self._trainer.state.global_step)
        self._trainer.state.stateful_callbacks[_STATE_KEY] = self._attachment.state_dict()
        # Every rank of a sharded model must go on checking, since the damage may be in another's shard.
        if not (self._engine.run.parallel.sharded or self._damage.finds_damage(together=False, with_optimizers=False)):
            self._allow_saving()

    def _conclude(self, *, explain: bool) -> None:
        """Act on the step if it is over, and take its loss out of the running total if it was dropped."""
        if explain:
            with muted(self._trainer):
                self._attachment.explain()
        if self._attachment.step_is_over() and self._engine.skipped:
            self._trainer._tr_loss.copy_(self._loss_before_step)
        self._engine.conclude()

    def _run_epoch(self, run_epoch: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            run_epoch(*args, **kwargs)
        except BaseException as error:
            counts = self._attachment.counts()
            self._on_exception()
            if isinstance(error, TrainingDiverged):  # there will be no next logging step
                self._trainer.log(counts)
            raise

    def _training_step(
        self, step: Callable[..., Tensor], model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        trainer = self._trainer

        def replay(again: Any) -> Tensor:
            return training_loss(trainer, trainer.model, again, num_items_in_batch)

        if self._attachment.begin(inputs, replay):
            self._loss_before_step.copy_(trainer._tr_loss)
        share = step(model, inputs, num_items_in_batch)
        self._engine.observe("loss", share * trainer.current_gradient_accumulation_steps)
        return share

    def _log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # `on_log` would be too late: the callbacks that report come before the user's.
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._attachment.counts())
            if self._engine.skipped:
                logs.pop("grad_norm", None)
        log(logs, *args, **kwargs)

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._damage.refuse_damage(together=True)
        self._trainer.state.stateful_callbacks[_STATE_KEY] = self._attachment.state_dict()
        save(*args, **kwargs)

    def _save_model(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Scripts often call it on one rank alone, which only a sharded model does not allow.
        if self._trainer.model is self._engine.run.model:
            self._damage.refuse_damage(together=self._engine.run.parallel.sharded, with_optimizers=False)
        save(*args, **kwargs)
