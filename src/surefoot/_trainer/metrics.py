"""Names the metrics, keeps their values and the loss over one phase, and leaves skipped steps out of them."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot._tensors.trees import leaves, map_tensors
from surefoot.callbacks import State

Metric = Callable[[Any, Any], Any]
Metrics = Mapping[str, Metric | str] | Iterable[Metric | str]

_RUNNING_BATCHES = 50


def _accuracy(y_pred: Tensor, y_true: Tensor) -> Tensor:
    if y_pred.ndim > 1 and y_true.shape == y_pred.shape and not ((y_true.sum(1) - 1).abs() > 0.02).any():
        y_true = y_true.argmax(1)  # soft targets; several labels for one sample do not sum to 1
    if y_pred.ndim < 2 or y_pred.shape[1] < 2 or y_true.shape != y_pred.shape[:1] + y_pred.shape[2:]:
        raise ValueError(
            "Accuracy needs class scores along axis 1 and class indices or probabilities, but the shapes are "
            f"{list(y_pred.shape)} and {list(y_true.shape)}. Pass a function or a torchmetric instead."
        )
    counted = y_true >= 0  # a negative label is the losses' ignore_index
    return (y_pred.argmax(1) == y_true).sum() / counted.sum().clamp(min=1)


_BUILT_IN: dict[str, Metric] = {
    "acc": _accuracy,
    "accuracy": _accuracy,
    "mae": nn.functional.l1_loss,
    "mse": nn.functional.mse_loss,
}


def name_metrics(metrics: Metrics) -> dict[str, Metric]:
    """Return the metrics by name. In a list, a function or a torchmetric goes by its own name."""
    if isinstance(metrics, str):
        metrics = [metrics]
    # A MetricCollection has items, though it is no Mapping.
    pairs = metrics.items() if hasattr(metrics, "items") else [(_own_name(m), m) for m in metrics]
    named: dict[str, Metric] = {}
    for name, metric in pairs:
        if name == "loss" and isinstance(metric, str):  # torchbearer's users ask for it; here it is always kept
            continue
        if name in named or name in ("loss", "skipped"):
            raise ValueError(f"The metric name {name!r} is taken. Pass a dict to choose the names.")
        if isinstance(metric, str) and metric not in _BUILT_IN:
            raise ValueError(f"No metric is named {metric!r}. The names are: {', '.join(_BUILT_IN)}.")
        if not isinstance(metric, str) and not callable(metric):
            raise TypeError(f"A metric is a name, a function or a torchmetric, not {metric!r}.")
        named[name] = _BUILT_IN[metric] if isinstance(metric, str) else metric
    return named


def _apply(metric: Metric, state: State) -> Any:
    """Apply a metric to the current batch. Mixup's two targets each count towards accuracy by their weight."""
    if metric is _accuracy and isinstance(state.y_true, (tuple, list)):
        if len(state.y_true) != 2 or (weight := state.extras.get("mixup_lambda")) is None:
            raise ValueError('Accuracy needs one target, or two and the first one\'s weight in state["mixup_lambda"].')
        first, second = (_accuracy(state.y_pred, target) for target in state.y_true)
        return weight * first + (1 - weight) * second
    return metric(state.y_pred, state.y_true)


def _is_torchmetric(metric: Metric) -> bool:
    """Return whether the metric keeps its own counts, in the manner of torchmetrics."""
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def _own_name(metric: Metric | str) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


class _Batch(NamedTuple):
    size: int
    values: dict[str, float]
    #: The prediction and the target, where a torchmetric waits for them.
    outputs: Any


class Meter:
    """Writes to `state.metrics`. A batch waits until its window closes, and counts only if that is kept.

    The meter without a prefix is that of training, and keeps running means as well.
    """

    def __init__(self, metrics: dict[str, Metric], state: State, *, prefix: str = "") -> None:
        self._state, self._prefix = state, prefix
        self._functions = {name: metric for name, metric in metrics.items() if not _is_torchmetric(metric)}
        self._torchmetrics: dict[str, Any] = {
            name: copy.deepcopy(metric) for name, metric in metrics.items() if name not in self._functions
        }
        for metric in self._torchmetrics.values():
            metric.to(state.device).persistent(True)  # or its state_dict would leave out its counts
        self._recent = {name: deque[float](maxlen=_RUNNING_BATCHES) for name in ("loss", *self._functions)}
        self.reset()

    def reset(self) -> None:
        """Begin an epoch. The running means carry on."""
        self._totals = dict.fromkeys(self._recent, 0.0)
        self._samples = self._skipped = 0
        self._waiting: list[_Batch] = []
        for metric in self._torchmetrics.values():
            metric.reset()

    def holds_bad_loss(self) -> bool:
        """Return whether the loss of the current batch, or of one that waits, is not finite."""
        losses = [self._state.loss.item(), *(batch.values["loss"] for batch in self._waiting)]
        return not all(map(math.isfinite, losses))

    def record(self) -> None:
        """Measure the current batch, and show its values whether or not they will count. Syncs the device."""
        state = self._state
        values = {"loss": state.loss.item()}
        # A metric may well raise on NaN, and must not end a run that the guard is about to save.
        doomed = state.phase == "train" and (state.skipped or (state.guard and not math.isfinite(values["loss"])))
        if self._functions and not doomed:
            with torch.no_grad():
                values |= {name: self._measure(name) for name in self._functions}
        outputs = map_tensors(Tensor.detach, (state.y_pred, state.y_true)) if self._torchmetrics else None
        self._waiting.append(_Batch(_size(state), values, outputs))
        for name, value in values.items():
            state.metrics[self._prefix + name] = value
            if not self._prefix:
                recent = [*self._recent[name], *(b.values[name] for b in self._waiting if name in b.values)]
                del recent[:-_RUNNING_BATCHES]
                state.metrics[f"running_{name}"] = sum(recent) / len(recent)

    def close_window(self, *, keep: bool = True) -> None:
        """Count the batches that wait, or drop them."""
        waiting, self._waiting = self._waiting, []
        if not keep:
            self._skipped += 1
            return
        for size, values, outputs in waiting:
            self._samples += size
            for name, value in values.items():
                self._totals[name] += value * size
                self._recent[name].append(value)
            for metric in self._torchmetrics.values():
                metric.update(*outputs)

    def finish(self) -> None:
        """Replace the last batch's values by the epoch's. An epoch of nothing but skips has none."""
        metrics = self._state.metrics
        for name, total in self._totals.items():
            metrics.pop(self._prefix + name, None)
            if self._samples:
                metrics[self._prefix + name] = total / self._samples
        for name, metric in self._torchmetrics.items() if self._samples else ():
            result = metric.compute()
            for path, value in leaves(result, name):
                metrics[self._prefix + path] = value.tolist() if isinstance(value, Tensor) else value
        if not self._prefix:
            for name, recent in self._recent.items():
                metrics.pop(f"running_{name}", None)
                if recent:
                    metrics[f"running_{name}"] = sum(recent) / len(recent)
            metrics["skipped"] = self._skipped

    def state_dict(self) -> dict[str, Any]:
        return {
            "totals": dict(self._totals),
            "samples": self._samples,
            "skipped": self._skipped,
            "recent": {name: list(recent) for name, recent in self._recent.items()},
            "torchmetrics": {name: metric.state_dict() for name, metric in self._torchmetrics.items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Take back the counts. A metric that the checkpoint lacks starts from nothing."""
        self.reset()
        self._samples, self._skipped = saved["samples"], saved["skipped"]
        for name, recent in self._recent.items():
            self._totals[name] = saved["totals"].get(name, 0.0)
            recent.clear()
            recent.extend(saved["recent"].get(name, ()))
        for name in self._torchmetrics.keys() & saved["torchmetrics"].keys():
            self._torchmetrics[name].load_state_dict(copy.deepcopy(saved["torchmetrics"][name]))

    def _measure(self, name: str) -> float:
        value = _apply(self._functions[name], self._state)
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"The metric {name!r} must return one number, not shape {list(value.shape)}.")
        return float(value.item() if isinstance(value, Tensor) else value)


def _size(state: State) -> int:
    """Return the batch's weight in a mean: the length of its first tensor, the target's if it has one."""
    if isinstance(state.y_true, Tensor) and state.y_true.ndim:
        return state.y_true.shape[0]
    tensors = (leaf for _, leaf in leaves((state.y_true, state.x)) if isinstance(leaf, Tensor) and leaf.ndim)
    return next((tensor.shape[0] for tensor in tensors), 1)
