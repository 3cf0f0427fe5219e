"""The private parts of the Hugging Face Trainer and of TRL's trainers. Each run probes its own trainer."""

import math
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor

from surefoot._compat.probing import Feature
from surefoot._patching import ignore, wrap


def prepared_inputs(trainer: Any, inputs: Any) -> Any:
    """Return a batch as `training_step` hands it to `compute_loss`. The loader has usually done all of that."""
    prepare = getattr(trainer, "_prepare_inputs", None)
    return prepare(inputs) if prepare else inputs


def around_checkpoints(trainer: Any, around: Callable[[Callable[[], None], str], None]) -> Callable[[], None]:
    """Send each checkpoint through `around(save, folder)`, and return what undoes that. `save` also evicts."""
    if not Feature(
        lambda: (trainer._save_checkpoint, trainer._get_output_dir(trial=None)),
        without="Checkpoints will not hold the guard's state, and the last good one may be deleted.",
    ):
        return ignore

    def save_checkpoint(save: Callable[..., None], model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        folder = os.path.join(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
        around(lambda: save(model, trial, *args, **kwargs), os.path.abspath(folder))

    return wrap(trainer, "_save_checkpoint", save_checkpoint)


class LossTotals:
    """Keeps skipped steps out of `loss` and `train_loss`, and calls `log_without_loss` where that leaves none to log.

    The running total is a local variable in some versions. In all of them it is passed to one method, after each
    step and once more after each epoch, so it is put right there.
    """

    #: The method in which the Trainer logs, evaluates and saves.
    AFTER_STEP = "_maybe_log_save_evaluate"

    def __init__(self, trainer: Any, log_without_loss: Callable[[], None]) -> None:
        self._trainer, self._log_without_loss = trainer, log_without_loss
        self._first_step = self._step = trainer.state.global_step
        self._skips, self._is_skipped = 0, False
        self._logged_skips = 0
        self._before: Tensor | None = None
        self._true_total: float | None = None
        available = Feature(
            lambda: (getattr(trainer, self.AFTER_STEP), trainer._globalstep_last_logged + trainer._total_loss_scalar),
            without="The Trainer's logged loss will include skipped steps.",
        )
        self.close = wrap(trainer, self.AFTER_STEP, self._after_step) if available else ignore

    def save(self) -> None:
        """Do nothing, since the total was copied after the step before."""

    def restore(self) -> None:
        self._is_skipped = True

    def _after_step(self, log_save_evaluate: Callable[..., None], total: Tensor, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        new_steps, self._step = trainer.state.global_step - self._step, trainer.state.global_step
        if self._true_total is not None:
            trainer._total_loss_scalar, self._true_total = self._true_total, None
        if self._is_skipped:
            total.zero_() if self._before is None else total.copy_(self._before)
            trainer._globalstep_last_logged += new_steps
            self._skips, self._is_skipped = self._skips + new_steps, False
        if trainer.control.should_log and self._skips > self._logged_skips:
            self._logged_skips = self._skips
            if trainer.state.global_step <= trainer._globalstep_last_logged:
                self._log_without_loss()
        log_save_evaluate(total, *args, **kwargs)
        self._before = total.clone()
        if self._skips and not new_steps:
            self._fill_in_skipped_steps(total.item())

    def _fill_in_skipped_steps(self, unlogged: float) -> None:
        """Count each as the mean of the others, since the final `train_loss` is divided by all steps."""
        trainer, steps = self._trainer, self._step - self._first_step
        self._true_total = total = trainer._total_loss_scalar
        mean = (total + unlogged) / (steps - self._skips) if steps > self._skips else math.nan
        trainer._total_loss_scalar = mean * steps - unlogged


class TRLMetrics:
    """Keeps skipped steps out of the lists that TRL's trainers average at each logging step."""

    def __init__(self, trainer: Any) -> None:
        is_trl = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
        available = Feature(
            lambda: [len(values) for values in self._lists().values()],
            without="TRL's metrics will include skipped steps.",
        )
        self._trainer = trainer
        self._is_on = is_trl and bool(available)
        self._lengths: dict[str, int] = {}

    def _lists(self) -> dict[str, list[float]]:
        return self._trainer._metrics["train"]

    def save(self) -> None:
        if self._is_on:
            self._lengths = {name: len(values) for name, values in self._lists().items()}

    def restore(self) -> None:
        self._keep(lambda name, values: values[: self._lengths.get(name, 0)])

    def forget_nonfinite(self) -> None:
        """Those of a pass are computed before its bad samples are dropped."""
        self._keep(lambda _, values: list(filter(math.isfinite, values)))

    def _keep(self, choose: Callable[[str, list[float]], list[float]]) -> None:
        lists = self._lists() if self._is_on else {}
        for name, values in list(lists.items()):
            values[:] = choose(name, values)
            if not values:  # TRL would divide by its length
                del lists[name]
