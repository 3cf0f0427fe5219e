"""Translates the events of one call of `fit` for the controller."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from functools import partial
from numbers import Real
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import Tensor

from surefoot._compat.lightning import LoggedValues, around_schedulers, around_training_step, logger_steps
from surefoot._patching import wrap
from surefoot._replay import RecordedStep
from surefoot._state.rng import RNGState
from surefoot._tensors.scan import has_nan
from surefoot.integrations._attachment import Attachment
from surefoot.integrations._good_checkpoints import GoodCheckpoints
from surefoot.integrations._run import GuardedRun
from surefoot.integrations.lightning._checkpoints import CheckpointKeeper
from surefoot.integrations.lightning._loggers import log
from surefoot.integrations.lightning._steps import (
    loss_in,
    muted,
    run_manual_step,
    run_training_step,
    run_validation_step,
)


class GuardedFit(GuardedRun):
    """Wraps a few of the trainer's methods until `close`, where no hook of a callback comes at the right time."""

    def __init__(self, trainer: Trainer, attachment: Attachment, *, resumed_from: Any) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._parts = optimizers, schedulers = _parts_of(trainer)
        self._step, self._logged = logger_steps(trainer), LoggedValues(trainer)
        super().__init__(
            attachment,
            self._module,
            trainer.model or self._module,
            optimizers,
            step=self._step(),
            totals=[self._logged],
            extra_state=_callback_states(trainer),
            scheduler=schedulers,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
        )
        # Under DDP, Lightning sends one call of `forward` to `training_step`, so a recording of that call is of no use.
        self._controller.components.keeps_recordings &= trainer.model is self._module
        self._keeper = CheckpointKeeper(trainer, attachment, GoodCheckpoints(self._controller.state.log), resumed_from)
        self._wrapped, self._wrapped_saving = ExitStack(), ExitStack()
        self._wrapped.callback(wrap(trainer.strategy, "backward", self._backward))
        self._wrapped.callback(around_schedulers(trainer, lambda: self._controller.skipped, self.end_batch))
        #: What the module would have logged for the samples that were kept.
        self._kept_values: dict[str, Tensor] = {}
        self._logged_in_step, self._outputs = copy(self._logged), dict[str, Any]()
        if self._controller.options.drop_samples:
            self._wrapped.callback(around_training_step(trainer, self._show_kept_loss))
        self._wrapped_saving.callback(self._keeper.close)
        self._wrapped_saving.callback(wrap(trainer, "save_checkpoint", self._save))
        self._together = True
        self._logged_steps = self._controller.state.counts["steps"]

    def is_outdated(self) -> bool:
        """Return whether an optimizer or a scheduler has been replaced, as weight averaging does in mid-run."""
        return self._parts != _parts_of(self._trainer)

    def begin_batch(self, batch: Any, batch_idx: int) -> None:
        # A manual step also runs the optimizers, so it is best replayed from its recording.
        is_recorded = not self._module.automatic_optimization and self._controller.components.keeps_recordings
        if self._controller.options.drop_samples:
            self._logged_in_step.save()
        divisors = (self._trainer.accumulate_grad_batches,) * self._module.automatic_optimization
        if zero := self._controller.components.zero:
            divisors += (zero.engine.gradient_accumulation_steps(),) * bool(divisors)
        self._begin_batch(batch, None if is_recorded else partial(self._loss, batch_idx), divisors)

    def begin_validation(self) -> None:
        self._controller.batches.model_needed()

    def end_validation_batch(self, output: Any, batch: Any, *indices: int) -> None:
        """Look for a NaN in the losses, and in what a callback monitors. Other metrics may be NaN by design."""
        monitored = {getattr(callback, "monitor", None) for callback in self._trainer.callbacks}  # type: ignore[attr-defined]
        logged = [(name, value) for name, value in self._logged.of_validation() if "loss" in name or name in monitored]
        for name, value in (*logged, (None, loss_in(output))):
            if isinstance(value, Tensor) and value.numel() == 1 and has_nan(value):
                replay = RecordedStep(batch, partial(self._validation_value, name, indices), RNGState.capture())
                return self._controller.actions.warn_of_evaluation(f"{name or 'the loss'} is NaN", replay)
        return None

    def close(self, *, together: bool) -> bool:
        """Return whether the model is damaged. Then, or in trouble, the trainer goes on protecting its checkpoints."""
        self._wrapped.close()
        self._controller.close()
        counts = self._controller.state.counts
        self._log(due=counts["skips"] > 0 and counts["steps"] > self._logged_steps)  # so that the log has their share
        self._detach(self._step())
        self._together = together
        damaged = self._finds_damage(together=together)
        if self._attachment.healthy and not damaged:
            self._wrapped_saving.close()
        return damaged

    def _step_ended(self) -> None:
        every = self._trainer.log_every_n_steps  # type: ignore[attr-defined]
        self._log(due=every > 0 and (self._step() + 1) % every == 0)

    def _log(self, *, due: bool) -> None:
        if due or self._attachment.has_new_incidents():
            self._logged_steps, text = self._controller.state.counts["steps"], self._attachment.take_incident_text()
            log(self._trainer, self._metrics(), text, self._step(), saves=due and self._controller.skipped)

    def _loss(self, batch_idx: int, _: object, batch: Any) -> Tensor:
        run = run_training_step if self._module.automatic_optimization else run_manual_step
        with muted(self._trainer) as logged, self._trainer.precision_plugin.train_step_context():
            loss = run(self._module, batch, batch_idx)
        if self._controller.state.replayer.is_redoing:
            self._kept_values = {
                name: torch.as_tensor(x).detach() for name, x in logged.items() if isinstance(x, (Tensor, Real))
            }
        return loss

    def _show_kept_loss(self, outputs: dict[str, Any]) -> None:
        """Lightning has copied the loss, and the module has logged it, before any sample was dropped."""
        self._outputs, passes = outputs, self._controller.step.micro_batches
        if any(each.drop for each in passes):
            if isinstance(outputs.get("loss"), Tensor) and passes[-1].backward:
                outputs["loss"] = passes[-1].backward.loss.clone()
            for logged in self._logged_in_step, self._logged:
                logged.replace_nonfinite(self._kept_values)
            self._kept_values = {}

    def end_batch(self) -> None:
        super().end_batch()
        if self._kept_values:  # the check between two micro-batches has dropped some
            self._show_kept_loss(self._outputs)

    def _validation_value(self, name: str | None, indices: tuple[int, ...], _: object, batch: Any) -> Tensor:
        with muted(self._trainer) as logged, torch.no_grad(), self._trainer.precision_plugin.val_step_context():
            loss = run_validation_step(self._module, batch, *indices)
        return torch.as_tensor(logged[name] if name else loss)

    def _backward(self, backward: Callable[..., Tensor], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # `on_before_backward` gets the loss only once a scaler has multiplied it.
        self._controller.passes.observed("loss", loss.detach() * self._trainer.accumulate_grad_batches)
        return backward(loss, *args, **kwargs)

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        # `on_save_checkpoint` comes after the state is read, and callbacks do not get it for weights alone.
        if self._trainer.lightning_module is not self._module:
            return save(filepath, *args, **kwargs)
        if not self._controller.closed:
            self._controller.batches.model_needed()
        is_damaged = self._refuse_damage(together=self._together, with_optimizers=not self.is_outdated())
        return self._keeper.save(
            partial(save, filepath, *args, **kwargs), filepath, together=self._together, is_damaged=is_damaged
        )


def _parts_of(trainer: Trainer) -> tuple[list[Any], list[Any]]:
    return list(trainer.optimizers), [config.scheduler for config in trainer.lr_scheduler_configs]


class _SWAState:
    def __init__(self, callback: StochasticWeightAveraging) -> None:
        self._callback = callback

    def state_dict(self) -> dict[str, Any]:
        return self._callback.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._callback.load_state_dict(state)
        if self._callback.n_averaged is not None:  # the callback reads a loaded count only when averaging begins
            self._callback.n_averaged.fill_(state["n_averaged"])


def _callback_states(trainer: Trainer) -> list[Any]:
    """Return the state of other callbacks that a rollback restores.

    `WeightAveraging` is not here, since its `AveragedModel` is found as any other is.
    """

    def of_class(name: str) -> list[Any]:  # by name, since `pytorch_lightning` has classes of its own
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        return [each for each in callbacks if name in [kind.__name__ for kind in type(each).__mro__]]

    return [*map(_SWAState, of_class("StochasticWeightAveraging")), *of_class("EarlyStopping")]
