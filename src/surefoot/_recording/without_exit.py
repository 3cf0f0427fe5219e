"""Lets a step that ends in `sys.exit` be replayed. A replay takes an ordinary error for the end of the step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from surefoot._recording.recording import Recording
from surefoot._replay import RecordedStep


def without_exit(step: RecordedStep) -> RecordedStep:
    if not isinstance(step, Recording):
        return RecordedStep(step.inputs, partial(_run, step.loss_fn), step.rng_state)
    twin = _RecordingWithoutExit([], None, None)
    vars(twin).update(vars(step))
    return twin


class _RecordingWithoutExit(Recording):
    def loss_fn(self, model: nn.Module, inputs: Any) -> Tensor:
        return _run(super().loss_fn, model, inputs)


def _run(loss_fn: Callable[[Any, Any], Tensor], model: Any, inputs: Any) -> Tensor:
    try:
        return loss_fn(model, inputs)
    except SystemExit as leaving:
        raise RuntimeError("the step has exited") from leaving
