"""The metrics that can be asked for by name, and the naming of the others."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from surefoot.callbacks import State

Metric = Callable[[Any, Any], Any]
Metrics = Mapping[str, Metric | str] | Iterable[Metric | str]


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


def measure(metric: Metric, state: State) -> Any:
    """Apply a metric to the current batch. Mixup's two targets each count towards accuracy by their weight."""
    if metric is _accuracy and isinstance(state.y_true, (tuple, list)):
        if len(state.y_true) != 2 or (weight := state.extras.get("mixup_lambda")) is None:
            raise ValueError('Accuracy needs one target, or two and the first one\'s weight in state["mixup_lambda"].')
        first, second = (_accuracy(state.y_pred, target) for target in state.y_true)
        return weight * first + (1 - weight) * second
    return metric(state.y_pred, state.y_true)


def is_torchmetric(metric: Metric) -> bool:
    """Return whether the metric keeps its own counts, in the manner of torchmetrics."""
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def _own_name(metric: Metric | str) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)
