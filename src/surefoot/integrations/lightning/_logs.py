"""Sends the guard's counts to Lightning's loggers, and takes a dropped step out of what they are sent."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from surefoot._tensors.trees import clone_tree

# Earlier micro-batches of a step have already reached these.
_LATEST_VALUES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def logger_step(trainer: Trainer) -> int:
    """Return the step that loggers are given. `global_step` counts each optimizer's steps apart."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def log_counts(trainer: Trainer, counts: dict[str, int]) -> None:
    """Log at once. `self.log` would wait for a logging step, which a run that stops never reaches."""
    for logger in trainer.loggers:
        logger.log_metrics(dict(counts), step=logger_step(trainer))
    trainer.callback_metrics.update({name: torch.tensor(float(count)) for name, count in counts.items()})


class LoggedValues:
    """What `self.log` and torchmetrics had gathered when a step began."""

    def __init__(self, trainer: Trainer) -> None:
        self._results = trainer.fit_loop.epoch_loop._results
        self._connector = trainer._logger_connector
        self._metrics = [child for child in trainer.lightning_module.modules() if isinstance(child, Metric)]
        self.save()

    def save(self) -> None:
        """Does not sync. Lightning replaces its totals and never writes to them, so references will do."""
        self._entries = {key: dict(vars(entry)) for key, entry in self._results.items()}
        self._latest = {name: dict(getattr(self._connector, name)) for name in _LATEST_VALUES}
        self._totals = [_MetricTotals(metric) for metric in self._metrics]

    def restore(self) -> None:
        """Put it all back. The dropped step then logs no value of its own, and adds none to the epoch's."""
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


class _MetricTotals:
    """A torchmetric's state. Its tensors are added to in place, and its lists only grow."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self._updates = metric, metric.update_count
        totals: dict[str, Any] = metric.metric_state
        self._lengths = {name: len(total) for name, total in totals.items() if isinstance(total, list)}
        self._tensors = {name: clone_tree(total) for name, total in totals.items() if name not in self._lengths}

    def restore(self) -> None:
        if self._updates and not self._metric.update_count:
            return  # it has been reset since
        lists = {name: getattr(self._metric, name)[:length] for name, length in self._lengths.items()}
        vars(self._metric).update(self._tensors | lists, _update_count=self._updates, _computed=None)
        self._metric._forward_cache = None
