"""Runs a recorded batch again, on changed weights or in float32, and leaves the run as it was.

An experiment uses only this rank. One that would communicate is left out, so no rank can be left waiting.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from surefoot._causes.activations import ForwardMeasurement
from surefoot._compat.dispatch import Call, OpDispatchMode, is_dense
from surefoot._diagnosis import rejects_a_value
from surefoot._failures import failures
from surefoot._recording import Recording
from surefoot._state.components import TrainingComponents
from surefoot._state.rng import RNGState
from surefoot._state.sandbox import sandboxed
from surefoot._step import StepState
from surefoot._tensors.layouts import real_values
from surefoot._tensors.trees import copy_batch
from surefoot._tensors.upcast import UpcastMode

logger = logging.getLogger("surefoot")

Replaying = Callable[[RNGState], AbstractContextManager[Any]]


class Batch:
    """One micro-batch of this rank. Losses are scaled to those of a whole step, which sums its micro-batches."""

    def __init__(self, step: StepState, index: int = -1, value: str | None = None) -> None:
        self.step, self.weight = step.number, len(step.micro_batches)
        self._micro_batch, self._value = step.micro_batches[min(index, self.weight - 1)], value

    @property
    def recording(self) -> Recording | None:
        # The recorder's is preferred, since it also divides the loss as the loop did for gradient accumulation.
        recorded = self._micro_batch.recordings.get(self._value or "loss") or None
        return recorded if recorded or self.weight > 1 else next(iter(self._micro_batch.replays(self._value)), None)

    @cached_property
    def nbytes(self) -> int:
        return self._micro_batch.nbytes()

    @property
    def loss(self) -> float:
        """The loss that it had in the run. Reading it syncs the device."""
        loss = self._micro_batch.loss
        return math.nan if loss is None or self._micro_batch.error else float(loss) * self.weight


@dataclass(frozen=True)
class Outcome:
    """What one replay gave. The loss is NaN if the step rejected one of its own values."""

    loss: float
    #: The norm of each of the parameters that were asked for, or None for one without a gradient.
    grad_norms: list[float | None] = field(default_factory=list)

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(value or 0) for value in (self.loss, *self.grad_norms))


class _WouldCommunicateError(Exception):
    pass


class Experiments:
    """The replays for one question. They run inside `replaying`, which keeps the guard from taking them for steps.

    `obstacle_to` returns a clause on why a recording must not be replayed, or None.
    """

    def __init__(
        self, components: TrainingComponents, replaying: Replaying, obstacle_to: Callable[[Recording], str | None]
    ) -> None:
        self._components, self._replaying, self._obstacle_to = components, replaying, cache(obstacle_to)
        #: Why experiments are left out, as a clause, or None.
        self.obstacle = "the model is sharded" if components.parallel.sharding.hides_gradients else None
        #: How many replays have run.
        self.count = 0

    def run(
        self,
        batch: Batch | None,
        *,
        weights: Iterable[tuple[Tensor, Tensor]] = (),
        float32: bool = False,
        gradients_of: Sequence[Tensor] = (),
        activations: ForwardMeasurement | None = None,
    ) -> Outcome | None:
        """Replay a batch, as if each parameter in `weights` had its value. Return None if that cannot be done."""
        if self.obstacle or not batch or not (recording := batch.recording):
            return None
        if obstacle := self._obstacle_to(recording):
            self.obstacle = obstacle
            return None
        self.count += 1
        components = self._components
        model: Any = components.given_model
        try:
            with ExitStack() as stack:
                stack.enter_context(self._replaying(recording.rng_state))
                sandbox = stack.enter_context(sandboxed(components.model, *recording.modules))
                sandbox.set_gradients_aside(gradients_of)
                stack.enter_context(_reading(weights))
                inputs = copy_batch(recording.inputs)
                if components.ranks.size > 1:
                    stack.enter_context(OpDispatchMode(_refuse_collectives))
                with ExitStack() as forward:
                    for context in self._modes(float32, activations):
                        forward.enter_context(context)
                    loss = recording.loss_fn(model, inputs)
                if not (gradients_of and loss.requires_grad):
                    return Outcome(loss.item() * batch.weight, [None] * len(gradients_of))
                scale = components.scaler.get_scale() if components.scaler and not float32 else 1.0
                sandbox.backward(loss * scale)
                return Outcome(loss.item() * batch.weight, [_norm(p.grad, scale) for p in gradients_of])
        except _WouldCommunicateError:
            self.obstacle = "the step communicates with other ranks"
        except failures() as error:
            logger.debug("An experiment on step %d raised %r", batch.step, error)
            if not float32 and (rejects_a_value(error) or "positive-definite" in str(error)):
                return Outcome(math.nan)
        return None

    def _modes(self, float32: bool, activations: ForwardMeasurement | None) -> Iterator[AbstractContextManager[Any]]:
        if float32:
            yield _WithoutAutocast()
            yield UpcastMode(torch.float32, {})
        if activations:
            yield activations.measuring(self._components.model)


class _WithoutAutocast(TorchFunctionMode):
    """Turns autocast off around each call, since the replayed code turns it on for itself."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with ExitStack() as stack:
            for device in ("cpu", "cuda", "mps", "xpu"):
                if torch.is_autocast_enabled(device):
                    stack.callback(torch.set_autocast_enabled, device, True)
                    torch.set_autocast_enabled(device, False)
            return func(*args, **(kwargs or {}))


def _reading(weights: Iterable[tuple[Tensor, Tensor]]) -> AbstractContextManager[Any]:
    """Give operations other values in place of these parameters, which a signal handler may be saving meanwhile."""
    copies: dict[int, torch.UntypedStorage] = {}

    def on_copy(tensor: Tensor) -> Tensor:
        if not is_dense(tensor) or (storage := copies.get(tensor.untyped_storage().data_ptr())) is None:
            return tensor
        return tensor.new_empty(0).set_(storage, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    for parameter, values in weights:
        if not is_dense(parameter):
            raise TypeError(f"a {type(parameter).__name__} cannot be given other values")
        if (storage := parameter.untyped_storage()).data_ptr() not in copies:  # an RNN's weights share one
            copies[storage.data_ptr()] = storage.clone()
        on_copy(parameter.detach()).copy_(values)
    return OpDispatchMode(lambda call: call.replace(on_copy).run()) if copies else nullcontext()


def _refuse_collectives(call: Call) -> Any:
    if call.op.is_collective:
        raise _WouldCommunicateError
    return call.run()


def _norm(gradient: Tensor | None, scale: float) -> float | None:
    return None if gradient is None else real_values(gradient).float().norm().item() / scale
