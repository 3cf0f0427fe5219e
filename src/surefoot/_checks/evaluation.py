"""Finds a NaN in what a model returns under evaluation, where no update would ever show it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from surefoot._replay import RecordedStep
from surefoot._state.rng import RNGState
from surefoot._tensors.scan import has_nan
from surefoot._tensors.trees import leaves


def nan_in(output: Any) -> str | None:
    """Say what holds NaN, if anything does. An infinity may be a mask. Syncs, as reading a metric would."""
    name, tensor = _result(output)
    return f"the model's {name} holds NaN" if tensor is not None and has_nan(tensor) else None


def as_recording(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RecordedStep:
    """Return a call under evaluation as a step that can be diagnosed."""
    bare = module.module if isinstance(module, DistributedDataParallel) else module

    @torch.no_grad()
    def loss_fn(_: nn.Module, inputs: Any) -> Tensor:
        values = list(inputs.values())
        tensor = _result(bare(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))))[1]
        assert tensor is not None
        return tensor.where(~tensor.isinf(), 0).float().mean()

    inputs = {str(index): value for index, value in enumerate(args)}
    return RecordedStep(inputs | kwargs, loss_fn, RNGState.capture())


def _result(output: Any) -> tuple[str, Tensor | None]:
    """Return the loss if the model computes one, and otherwise its first output."""
    if isinstance(output, Mapping) and isinstance(loss := output.get("loss"), Tensor):
        return "loss", loss
    tensors = (leaf for _, leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point())
    return "output", next(tensors, None)
