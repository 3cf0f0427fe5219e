"""Translates the events of one call of `train` for the controller."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import EarlyStoppingCallback

from surefoot._compat.huggingface import LossTotals, TRLMetrics, around_checkpoints
from surefoot._errors import TrainingDiverged
from surefoot._patching import wrap
from surefoot._recording import recorder
from surefoot._step import ACCUMULATING
from surefoot._tensors.trees import batch_tensors
from surefoot.integrations._attachment import Attachment
from surefoot.integrations._good_checkpoints import GoodCheckpoints
from surefoot.integrations._run import GuardedRun
from surefoot.integrations.huggingface._console import INCIDENTS, short_lines
from surefoot.integrations.huggingface._token_count import TokenCount
from surefoot.integrations.huggingface._trainer import bare_optimizer, muted, training_loss

# The guard's key in the `stateful_callbacks` of trainer_state.json. As an `ExportableState` it would come back
# only on request, and then in a new callback, whose incidents the user cannot reach.
_STATE_KEY = "surefoot"


class GuardedTraining(GuardedRun):
    """Wraps some of the trainer's methods until `close`, since its callbacks see no batch, loss or exception."""

    def __init__(self, trainer: Any, attachment: Attachment, on_exception: Callable[[], None]) -> None:
        self._trainer, self._on_exception = trainer, on_exception
        if saved := trainer.state.stateful_callbacks.get(_STATE_KEY):
            attachment.load_state_dict(saved)
        #: The tensors of the batch that has started, until `compute_loss` is called on it.
        self._started: list[Tensor] | None = None
        callbacks = trainer.callback_handler.callbacks
        with ExitStack() as stack:
            losses, self._trl_metrics = LossTotals(trainer, self._log_without_loss), TRLMetrics(trainer)
            stack.callback(losses.close)
            super().__init__(
                attachment,
                trainer.model,
                trainer.model_wrapped,
                [bare_optimizer(trainer)],
                step=trainer.state.global_step,
                totals=[losses, self._trl_metrics],
                extra_state=[_Patience(each) for each in callbacks if isinstance(each, EarlyStoppingCallback)],
                is_resumed=trainer.state.global_step > 0,
                first_number=1,
                tokenizer=trainer.processing_class,
                scheduler=trainer.lr_scheduler,
                scaler=trainer.accelerator.scaler,
            )
            self._wrapped = stack.pop_all()
        self._controller.state.checks.wiring.is_averaged = True
        self._good, checkpoints = GoodCheckpoints(self._controller.state.log), attachment.checkpoints
        if saved and checkpoints.last_good and not checkpoints.latest_is_troubled:  # the one that this run resumes
            self._good.saved(checkpoints.last_good, is_good=os.path.exists(checkpoints.last_good))
        self._count = TokenCount(trainer, self._controller)
        if drops := self._controller.phases.drops:
            drops.after_passes = self._count.correct
        datasets = {f"trainer.{name}": getattr(trainer, name) for name in ("train_dataset", "eval_dataset")}
        self._controller.actions.diagnoser.rows.name_datasets(datasets)
        self._wrapped.callback(wrap(trainer, "training_step", self._training_step))
        self._wrapped.callback(wrap(trainer, "compute_loss", self._compute_loss))
        self._wrapped.callback(wrap(trainer, "log", self._log))
        self._wrapped.callback(around_checkpoints(trainer, self._save_checkpoint))
        self._allow_saving = wrap(trainer, "save_model", self._save_model)
        # The loop itself is already running, so exceptions are seen in what it calls.
        for owner, name in (
            (trainer, "get_batch_samples"),
            (trainer, "training_step"),
            (trainer.optimizer, "step"),
            (trainer.callback_handler, "call_event"),
            (trainer, LossTotals.AFTER_STEP),
        ):
            if hasattr(owner, name):
                self._wrapped.callback(wrap(owner, name, self._closing_on_exception))

    def close(self) -> None:
        """Unwrap the trainer, except that it goes on refusing to save a model that is damaged."""
        self._wrapped.close()
        self._good.forget_missing()  # at the end the Trainer may delete all but the best
        self._detach(self._trainer.state.global_step)
        self._trainer.state.stateful_callbacks[_STATE_KEY] = self._attachment.state_dict()
        # Every rank of a sharded model must go on checking, since the damage may be in another's shard.
        is_sharded = self._controller.components.parallel.sharded
        if not (is_sharded or self._finds_damage(together=False, with_optimizers=False)):
            self._allow_saving()

    def _closing_on_exception(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except BaseException as error:
            if not (self._controller.closed or self._controller.replaying):
                self.fail(error)
                self._on_exception()
                if isinstance(error, TrainingDiverged):  # there will be no next logging step
                    self._log_without_loss()
            raise

    def _training_step(
        self, step: Callable[..., Tensor], model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        trainer = self._trainer

        def loss_fn(_: object, again: Any) -> Tensor:
            with muted(trainer):  # on the bare model, which waits for no other rank
                return training_loss(trainer, trainer.model, again, num_items_in_batch)

        self._begin_batch(inputs, loss_fn)
        self._started, self._count.total = batch_tensors(inputs), num_items_in_batch
        share = step(model, inputs, num_items_in_batch)
        self._started = None
        if not trainer.is_deepspeed_enabled:  # which has made its update by now, from the loss of the backward pass
            self._controller.passes.observed("loss", share * trainer.current_gradient_accumulation_steps)
        drops, now = self._controller.phases.drops, self._controller.step
        if drops and trainer.accelerator.sync_gradients and now.phase is ACCUMULATING and drops.is_on_alert(now):
            with recorder.paused():
                return share + self._count.correct(now)
        return share

    def _compute_loss(self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Follow a trainer that makes its inputs from the batch, as GRPO does by generating text."""
        started, self._started = self._started, None
        if started is not None and list(map(id, started)) != list(map(id, batch_tensors(inputs))):
            self._controller.batches.replaced(inputs)
        return compute(model, inputs, *args, **kwargs)

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # `on_log` would be too late: the callbacks that report come before the user's.
        if "loss" not in logs and "train_loss" not in logs:
            return log(logs, *args, **kwargs)
        if self._controller.skipped:
            logs.pop("grad_norm", None)
        return self._log_with_counts(log, logs, *args, **kwargs)

    def _log_without_loss(self) -> None:
        self._log_with_counts(self._trainer.log, {})

    def _log_with_counts(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._controller.state.log.counts["dropped_samples"]:
            self._trl_metrics.forget_nonfinite()
        text = self._attachment.take_incident_text()
        entry = {**self._metrics(), **({INCIDENTS: text} if text else {})}
        with short_lines(self._trainer, entry):
            log(row := logs | entry, *args, **kwargs)
        # The last row is also the result of `train`, which `log_metrics` prints with every line as wide as the widest.
        logs.clear()
        logs.update({key: value for key, value in row.items() if key != INCIDENTS})

    def _save_checkpoint(self, save: Callable[[], None], folder: str) -> None:
        is_good = not self._refuse_damage(together=True) and self._attachment.healthy
        self._good.removed(folder)  # its files are overwritten one by one
        self._save_and_evict(save, folder)
        self._good.saved(folder, is_good=is_good)
        self._good.forget_missing()

    def _save_and_evict(self, save: Callable[[], None], folder: str) -> None:
        """A checkpoint that is not good evicts only others like it."""
        trainer, checkpoints, healthy = self._trainer, self._attachment.checkpoints, self._attachment.healthy
        checkpoints.note(folder, healthy=healthy)
        trainer.state.stateful_callbacks[_STATE_KEY] = self._attachment.state_dict()
        if healthy or (limit := trainer.args.save_total_limit or 0) <= 0:
            return save()
        trainer.args.save_total_limit = None
        try:
            save()
        finally:
            trainer.args.save_total_limit = limit
        best = trainer.state.best_model_checkpoint
        for old in Path(folder).parent.glob("checkpoint-*") if trainer.args.should_save else ():
            if str(old) in checkpoints.troubled and old.name not in (Path(folder).name, best and Path(best).name):
                shutil.rmtree(old, ignore_errors=True)
        return None

    def _save_model(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Scripts often call it on one rank alone, which only a sharded model does not allow.
        if self._trainer.model is self._controller.components.model:
            self._refuse_damage(together=self._controller.components.parallel.sharded, with_optimizers=False)
        save(*args, **kwargs)


class _Patience:
    """The count of an early stopping callback, which a rollback restores."""

    def __init__(self, callback: EarlyStoppingCallback) -> None:
        self._callback = callback

    def state_dict(self) -> dict[str, int]:
        return {"count": self._callback.early_stopping_patience_counter}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._callback.early_stopping_patience_counter = state["count"]
