"""Runs a pass again for good, in place of the run's own."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from operator import truediv
from typing import Any

import torch
from torch import Tensor

from surefoot._compat.graph import leaves_of
from surefoot._compat.hooks import other_threads_may_draw
from surefoot._patching import own_calls
from surefoot._recording import Recording, recorder
from surefoot._replay import RecordedStep, Replayer
from surefoot._state.buffers import SavedBuffers
from surefoot._state.components import TrainingComponents
from surefoot._state.rng import RNGState
from surefoot._step import BackwardCall, MicroBatch
from surefoot._tensors.losses import LossFunction


def way_to_redo(micro_batch: MicroBatch, recording: Recording | None) -> RecordedStep | None:
    """Return what computes the very loss that a backward pass starts from. An adapter observes its own just before."""
    batch, loss_fn, divisors = micro_batch.batch, micro_batch.loss_fn, micro_batch.divisors
    if loss_fn and divisors and micro_batch.observed and batch and batch.is_recoverable():
        return RecordedStep(batch.recover(), partial(_divided, loss_fn, divisors), batch.rng_state)
    return recording if recording and recording.is_complete else None


def _divided(loss_fn: LossFunction, divisors: tuple[int, ...], model: Any, batch: Any) -> Tensor:
    return reduce(truediv, divisors, loss_fn(model, batch))


class Redo:
    """Runs forward passes one after another, with the random numbers that they would have had in the first place.

    A generator that none of them draws from is left where the run has brought it. So are all, beside another thread.
    """

    def __init__(self, components: TrainingComponents, replayer: Replayer) -> None:
        self._components, self._replayer = components, replayer
        self._now = None if other_threads_may_draw() else RNGState.capture()
        self._moved: dict[str, Any] = {}
        #: The state that the latest pass first had, and the one that it has had now.
        self._start: tuple[RNGState, RNGState] | None = None

    def forward(
        self, step: RecordedStep, call: BackwardCall, until_backward: ExitStack, awaited: Sequence[Tensor] = ()
    ) -> "Forward":
        """The `awaited` leaves get a gradient in any case: zero, if the new loss does not depend on them."""
        if self._start is None or self._start[0] is not step.rng_state:  # two losses may share one forward pass
            self._start = step.rng_state, step.rng_state._replace(**self._moved)
        start = self._start[1]
        step = step.redrawn(start)
        if self._now:
            start.restore()
        try:
            with self._components.parallel.bypassed():
                loss = self._replayer.redo(step, until_backward)
            self._moved |= RNGState.capture().changes_since(start)
        finally:
            if self._now:
                self._now._replace(**self._moved).restore()
        with own_calls, torch.enable_grad():
            root = call.scale(loss) if call.scale else loss
            reached = set(map(id, leaves_of(root))) if awaited else set()
            root = _with_zero_gradients(root, [leaf for leaf in awaited if id(leaf) not in reached])
        self._components.parallel.expect_backward(root, call.sync_settings)
        return Forward(step, loss, root)

    def cancel(self) -> None:
        if self._now:
            self._now.restore()

    def stand_in(self, leaves: list[Tensor], call: BackwardCall) -> Tensor:
        """Return a loss that gives these leaves a zero gradient, so that DDP has something to average."""
        with torch.enable_grad():
            root = _with_zero_gradients(torch.zeros_like(call.loss, requires_grad=True), leaves)
        self._components.parallel.expect_backward(root, call.sync_settings)
        return root


def _with_zero_gradients(root: Tensor, leaves: Sequence[Tensor]) -> Tensor:
    return sum((leaf.flatten()[:0].real.sum().to(root) for leaf in leaves if leaf.requires_grad), root)


class Forward:
    """A forward pass that has run again. `root` is its loss times the loss scale."""

    def __init__(self, step: RecordedStep, loss: Tensor, root: Tensor) -> None:
        self._step, self.loss, self.root = step, loss.detach(), root

    def show(self, call: BackwardCall, recording: Recording | None) -> None:
        """Write its loss, and the terms of that, to the loop's own tensors."""
        self._step.update_terms()
        call.loss.data.copy_(self.loss.view_as(call.loss))
        if recording and not self._step.terms:
            recording.set_loss(self.loss)


@contextmanager
def gradients_zeroed(components: TrainingComponents, root: Tensor) -> Iterator[None]:
    """Have a backward pass communicate and run its hooks as usual, and add nothing to any gradient."""
    with ExitStack() as hooks:
        for leaf in {id(leaf): leaf for leaf in (*leaves_of(root), *components.leaves())}.values():
            if leaf.requires_grad:
                hooks.enter_context(leaf.register_hook(torch.zeros_like))
        yield


@contextmanager
def buffers_kept(components: TrainingComponents) -> Iterator[None]:
    present = SavedBuffers(components.model)
    present.save()
    try:
        yield
    finally:
        present.restore()


def fill_retained_gradients(components: TrainingComponents) -> None:
    """The loop may read the gradient of a tensor in a graph that no backward pass will go through."""
    held = [value for module in components.model.modules() for value in vars(module).values()]
    held += [item for value in held if type(value) in (list, tuple) for item in value]
    held += [item for value in held if type(value) is dict for item in value.values()]
    for tensor in (*held, *recorder.paused().tape.tensors()):
        if isinstance(tensor, Tensor) and tensor.retains_grad and tensor.grad is None:
            tensor.grad = torch.zeros_like(tensor)
