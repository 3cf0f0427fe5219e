"""The private parts of Lightning's Trainer and of torchmetrics. Each run probes its own trainer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from surefoot._compat.probing import Feature
from surefoot._patching import ignore, wrap

# Earlier micro-batches of a step have already reached these.
_LATEST_VALUES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def logger_steps(trainer: Any) -> Callable[[], int]:
    """Return what tells the step that loggers are given. `global_step` counts each optimizer's steps apart."""

    def step() -> int:
        return trainer.fit_loop.epoch_loop._batches_that_stepped

    available = Feature(step, without="The guard's steps are counted by global_step, and may differ from the logs.")
    return step if available else lambda: trainer.global_step


def around_schedulers(trainer: Any, is_skipped: Callable[[], bool], after: Callable[[], None]) -> Callable[[], None]:
    """Hold a skipped step's schedulers, and call `after` before the epoch's step. Returns what undoes that.

    `on_train_batch_end` comes after both kinds, and other callbacks may get it first.
    """
    if not Feature(
        lambda: trainer.fit_loop.epoch_loop.update_lr_schedulers,
        without="A skip in an epoch's last batch will also hold the schedulers that step once per epoch.",
    ):
        return ignore

    def schedule(update: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        held = interval == "step" and is_skipped()
        if not held:
            update(interval, update_plateau_schedulers)
        if interval == "step" and not update_plateau_schedulers:
            after()
        if held:  # a scheduler that steps every so many batches has its turn now or never
            strategy, configs = trainer.strategy, trainer.lr_scheduler_configs
            strategy.lr_scheduler_configs = [config for config in configs if config.frequency > 1]
            try:
                update(interval, update_plateau_schedulers)
            finally:
                strategy.lr_scheduler_configs = configs

    return wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", schedule)


class LoggedValues:
    """What `self.log` and torchmetrics have gathered, so that a skipped step can be taken out of it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._metrics = [child for child in trainer.lightning_module.modules() if isinstance(child, Metric)]
        self._available = Feature(
            self._probe,
            without="Lightning's logs will include skipped steps, and a NaN that validation logs will go unnoticed.",
        )
        self.save()

    def _probe(self) -> object:
        self._save()
        loop = self._trainer.fit_loop.epoch_loop
        return loop._results._forked_name, loop.val_loop._results, [each._update_count for each in self._metrics]

    def save(self) -> None:
        if self._available:
            self._save()

    def _save(self) -> None:
        """Does not sync. Lightning replaces its totals and never writes to them, so references will do."""
        self._results, self._connector = self._trainer.fit_loop.epoch_loop._results, self._trainer._logger_connector
        self._entries = {key: dict(vars(entry)) for key, entry in self._results.items()}
        self._latest = {name: dict(getattr(self._connector, name)) for name in _LATEST_VALUES}
        self._totals = [_MetricTotals(metric) for metric in self._metrics]

    def restore(self) -> None:
        """Put it all back. The skipped step then logs no value of its own, and adds none to the epoch's."""
        if not self._available:
            return
        # Only what training logs: a validation in the middle of the step keeps its results.
        names = {name for entry in self._results.values() for name in self._results._forked_name(entry, on_step=True)}
        for store, saved in self._latest.items():
            live = getattr(self._connector, store)
            for name in names & live.keys():
                del live[name]
            live.update({name: saved[name] for name in names & saved.keys()})
        for key in self._results.keys() - self._entries.keys():
            del self._results[key]
        for key, attributes in self._entries.items():
            vars(self._results[key]).update(attributes, _forward_cache=None)
        for totals in self._totals:
            totals.restore()

    def replace_nonfinite(self, values: dict[str, Tensor]) -> None:
        """Take the step's part out of each total that it has spoiled, and put in one of these values, by name.

        Without one, the step logs nothing under that name.
        """
        if not self._available:
            return
        for key, entry in list(self._results.items()):
            if isinstance(entry._forward_cache, Tensor) and not entry._forward_cache.isfinite().all():
                entry._forward_cache = None
            if not entry.is_tensor or entry.value.isfinite().all():
                continue
            before, value = self._entries.get(key, {}), values.get(entry.meta.name)
            if "value" in before and not before["value"].isfinite().all() and entry.meta.is_mean_reduction:
                continue
            if value is None:
                vars(entry).update(before, _forward_cache=None)
                if not before:
                    del self._results[key]
                continue
            total, count = before.get("value", 0.0), before.get("cumulated_batch_size", 0)
            total, count = (0.0, 0) if before.get("has_reset") else (total, count)
            entry._forward_cache = value = torch.as_tensor(value).detach().reshape(()).to(entry.value)
            if not entry.meta.on_epoch or entry.meta.is_max_reduction or entry.meta.is_min_reduction:
                entry.value = before.get("value", value) if entry.meta.on_epoch else value
            else:
                entry.value = total + value * (
                    entry.cumulated_batch_size - count if entry.meta.is_mean_reduction else 1
                )
        for totals in self._totals:
            if not totals.are_finite():
                totals.restore()

    def of_validation(self) -> list[tuple[str, Tensor]]:
        """Return the name and the running total of each number that the current validation has logged."""
        entries = self._trainer.fit_loop.epoch_loop.val_loop._results.values() if self._available else ()
        return [
            (entry.meta.name, entry.value)
            for entry in entries
            if entry.is_tensor and entry.meta.fx == "validation_step" and not entry.has_reset
        ]


class _MetricTotals:
    """A torchmetric's state. Its tensors are added to in place, and its lists only grow."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self._updates = metric, metric.update_count
        totals: dict[str, Any] = metric.metric_state
        self._lengths = {name: len(total) for name, total in totals.items() if isinstance(total, list)}
        self._tensors = {name: total.detach().clone() for name, total in totals.items() if isinstance(total, Tensor)}

    def are_finite(self) -> bool:
        names = [name for name, before in self._tensors.items() if before.isfinite().all()]
        return all(getattr(self._metric, name).isfinite().all() for name in names)

    def restore(self) -> None:
        if self._updates and not self._metric.update_count:
            return  # it has been reset since
        lists = {name: getattr(self._metric, name)[:length] for name, length in self._lengths.items()}
        vars(self._metric).update(self._tensors | lists, _update_count=self._updates, _computed=None)
        self._metric._forward_cache = None


def around_training_step(trainer: Any, after: Callable[[dict[str, Any]], None]) -> Callable[[], None]:
    """Show `after` the outputs that callbacks will get, and return what undoes that."""

    def run(optimize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        after(outputs := optimize(*args, **kwargs))
        return outputs

    if not Feature(
        lambda: trainer.fit_loop.epoch_loop.automatic_optimization.run,
        without="Lightning's callbacks will get a loss that includes the dropped samples.",
    ):
        return ignore
    return wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "run", run)
