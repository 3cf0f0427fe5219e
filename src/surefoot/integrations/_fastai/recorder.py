"""Keeps a bad batch out of what fastai's `Recorder` adds up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor


@contextmanager
def batch_left_out(learner: Any, kept_loss: float | None = None) -> Iterator[None]:
    """Put it around `after_batch`. Without a `kept_loss`, the loss is the smoothed one, which then stays the same."""
    recorder = getattr(learner, "recorder", None)
    smooth = recorder.smooth_loss if recorder else None
    is_first = kept_loss is None and not (smooth and smooth.count)
    if kept_loss is None:
        kept_loss = float(smooth.value) if smooth and not is_first else 0.0
    if math.isfinite(kept_loss):
        learner.loss = torch.full_like(learner.loss.detach(), kept_loss)
    metrics = list(learner.metrics) if recorder and recorder.train_metrics else []
    saved = [{name: _copied(value) for name, value in vars(metric).items()} for metric in metrics]
    try:
        yield
    finally:
        for metric, state in zip(metrics, saved, strict=True):
            vars(metric).update(state)
        if smooth and is_first:
            smooth.reset()


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy(value) if isinstance(value, (list, dict)) else value
