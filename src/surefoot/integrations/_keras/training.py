"""Translates the training steps of one Keras model for the controller."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import keras
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from surefoot._compat import keras as compat
from surefoot._compat.backward_end import in_backward_pass
from surefoot._compat.compiler import around_eagerly
from surefoot._guard.global_hooks import note_scaled_loss
from surefoot._patching import PatchGroup, own_calls, wrap
from surefoot._recording import recorder
from surefoot._state.class_names import named
from surefoot._state.optimizer import parameters_of
from surefoot.integrations._attachment import Attachment
from surefoot.integrations._faces import BatchwiseRun
from surefoot.integrations._keras.metrics import MetricValues, mended
from surefoot.integrations._keras.optimizer import KerasOptimizer, without_loss_scale
from surefoot.integrations._keras.view import ModelView

_NO_THREAD = 0


class _LossFound(BaseException):
    """Leaves a `train_step` that is run again, before it changes anything."""


def refuse_unsupported(model: Any) -> None:
    if model.jit_compile and not model.run_eagerly:
        raise ValueError("with jit_compile=True its update is inside a compiled graph. Compile with jit_compile=False.")
    if keras.distribution.distribution() is not None or (dist.is_available() and dist.is_initialized()):
        raise ValueError("surefoot guards Keras on one device only.")


def optimizers_of(model: Any) -> list[Any]:
    """Return the optimizers that a step may use. A custom one, such as a GAN's, has them in attributes."""
    if not compat.has_own_train_step(model):
        return [model.optimizer] if model.optimizer is not None else []
    values = [
        value for layer in compat.layers_of(model) if isinstance(layer, keras.Model) for value in vars(layer).values()
    ]
    values += [item for value in values if isinstance(value, (list, tuple)) for item in value]
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    found = {id(value): value for value in values if isinstance(value, (keras.Optimizer, Optimizer))}
    for inner in [without_loss_scale(each) for each in found.values() if without_loss_scale(each) is not each]:
        found.pop(id(inner), None)
    return list(found.values())


class GuardedModel(BatchwiseRun):
    """Lasts over many calls of `fit` and `train_on_batch`, and does nothing between them."""

    def __init__(self, model: Any, optimizers: list[Any], attachment: Attachment) -> None:
        self._model, self._optimizers, self._weights = model, optimizers, model.trainable_weights
        self._is_custom = compat.has_own_train_step(model)
        self._faces = {
            id(each): named(KerasOptimizer, type(without_loss_scale(each)).__name__)(each)
            for each in optimizers
            if not isinstance(each, Optimizer)
        }
        of_torch = [each for each in optimizers if isinstance(each, Optimizer)]
        taken = {id(parameter) for each in of_torch for parameter in parameters_of(each)}
        for face in list(self._faces.values())[:1]:  # until an update shows which optimizer has which
            face.take([weight for weight in self._weights if id(weight.value) not in taken])
        self._view = view = named(ModelView, type(model).__name__)(model)
        super().__init__(attachment, view, view, [*self._faces.values(), *of_torch], step=0, totals=[], extra_state=[])
        components = self._controller.components
        scales: list[Any] = [face.loss_scale for face in self._faces.values() if face.loss_scale]
        components.scaler = components.scaler or next(iter(scales), None)
        components.keeps_recordings &= self._is_custom
        self._unsubscribe = _PATCHES.subscribe(self)
        #: How many backward passes the running step has had, and its loss before the loss scale.
        self._passes = 0
        self._unscaled: Tensor | None = None
        self._seeds_drawn: list[Tensor] = []
        #: The metrics before the running step, and after it had it been without its bad samples.
        self._metrics_before: MetricValues | None = None
        self._metrics_kept: MetricValues | None = None
        #: Empty metrics, to go back to if another batch follows the one that was skipped.
        self._metrics_to_restore: MetricValues | None = None
        self._last_logs: Any = None
        self._rest()

    def is_outdated(self, model: Any) -> bool:
        now, then = (
            [model, *optimizers_of(model), *model.trainable_weights],
            [self._model, *self._optimizers, *self._weights],
        )
        return self._controller.closed or list(map(id, now)) != list(map(id, then))

    def close(self) -> None:
        self._unsubscribe()
        super().close()

    def start_fit(self) -> None:
        """It may have other data, or new weights."""
        self._controller.state.forget_normal_levels()
        self._last_logs = None

    def train(self, step: Callable[[], Any], batch: Any, *, is_fit: bool) -> Any:
        """Run one `train_step`, and return its logs. Those of `fit` leave out a batch that was skipped."""
        controller = self._controller
        with recorder.paused():
            if self._metrics_to_restore:
                self._metrics_to_restore.restore()
            self._view.find_global_seed()
            before = self._metrics_before = MetricValues(self._model)
        self._passes, self._unscaled, self._metrics_kept, self._metrics_to_restore = 0, None, None, None
        self._seeds_drawn = []
        try:
            self._begin_batch(batch, self._loss, (1,))
            micro_batch = controller.step.micro_batches[-1]
            with self._optimizers_wrapped():
                logs = step()
            with recorder.paused():
                self._keep_seeds()
                self.end_batch()
                if self._is_spoiled(micro_batch):
                    return self._mend(logs, before, is_fit=is_fit)
        except BaseException as error:
            self.fail(error)
            controller.batches.loop_left()
            raise
        finally:
            self._rest()
        self._last_logs = logs
        return logs

    def _rest(self) -> None:
        """Another model may train the same layers, and the guard passes over backward passes on other threads."""
        self._controller.phases.thread = _NO_THREAD

    def _keep_seeds(self) -> None:
        """A skip takes the seeds back with the buffers. Where the fault may lie in a draw, it must not come again."""
        backup = self._controller.phases.backup
        if self._controller.skipped and backup.rng_state is None and self._seeds_drawn:
            for seed, drawn in zip(self._view.seeds, self._seeds_drawn, strict=False):
                seed.copy_(drawn)
            self._controller.components.buffers.save()

    def _mend(self, logs: Any, before: MetricValues, *, is_fit: bool) -> Any:
        is_skipped = self._controller.skipped
        if self._metrics_kept and not is_skipped:
            self._metrics_kept.restore()
        elif before.are_empty():  # Keras would report a loss of 0, if no other batch followed
            self._metrics_to_restore = before if is_fit else None
            if not is_fit or self._controller.state.log.is_lost:
                return logs
            return mended(logs, logs, self._last_logs, dict.fromkeys(logs if isinstance(logs, dict) else (), 0.0))
        else:
            before.restore()
        if self._controller.state.log.is_lost:  # so that `TerminateOnNaN` ends it
            return logs
        return mended(logs, self._model.get_metrics_result(), logs, self._last_logs)

    @contextmanager
    def _optimizers_wrapped(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                if face := self._faces.get(id(optimizer)):
                    stack.callback(wrap(optimizer, "apply", partial(self._apply, optimizer, face)))
                    if face.loss_scale:
                        stack.callback(wrap(optimizer, "scale_loss", self._scale_loss))
            yield

    def _scale_loss(self, scale: Callable[[Any], Any], loss: Any) -> Any:
        self._unscaled = loss
        return note_scaled_loss(scale, loss)

    def backward(self, backward: Callable[[], None], root: Tensor) -> None:
        """The first backward pass of a step has its loss. Later ones can be replayed only from their recordings."""
        self._passes += 1
        if self._passes == 1:
            self._controller.passes.observed("loss", root if self._unscaled is None else self._unscaled)
        self._unscaled = None
        backward()
        if self._passes > 1:
            self._controller.step.micro_batches[-1].loss_fn = None

    def _apply(
        self,
        optimizer: Any,
        face: KerasOptimizer,
        apply: Callable[..., Any],
        grads: Any,
        trainable_variables: Any = None,
    ) -> None:
        if not len(grads) or (trainable_variables is None and not optimizer.built):
            return apply(grads, trainable_variables)
        with recorder.paused():
            variables = list(compat.variables_of(optimizer) if trainable_variables is None else trainable_variables)
            if not optimizer.built:  # an update can be undone only in state that exists before it
                optimizer.build(variables)
                optimizer.built = True
            if face.take(variables):
                self._take_from_others(face)
            self._seeds_drawn = [seed.clone() for seed in self._view.seeds]
            if not self._passes:
                self._controller.step.micro_batches[-1].loss_fn = None
        with self._as_gradients(parameters_of(face), grads):
            face.clip_by_value()
            face.run(lambda gradients: apply(gradients, trainable_variables and variables))
        return None

    def _take_from_others(self, face: KerasOptimizer) -> None:
        taken = set(map(id, parameters_of(face)))
        for group in (other.param_groups[0] for other in self._faces.values() if other is not face):
            group["params"] = [parameter for parameter in group["params"] if id(parameter) not in taken]

    @contextmanager
    def _as_gradients(self, parameters: list[Tensor], given: Any) -> Iterator[None]:
        """The guard reads `.grad`, and a custom step may apply gradients that it has made itself."""
        with recorder.paused():
            others = [(p, p.grad, new) for p, new in zip(parameters, given, strict=True) if p.grad is not new]
            for parameter, _, new in others:
                parameter.grad = None if new is None else keras.ops.convert_to_tensor(new).detach().to(parameter)
            if others:
                self._forbid_redo()
        try:
            yield
        finally:
            with recorder.paused():
                for parameter, own, _ in () if self._controller.skipped else others:
                    parameter.grad = own

    def _loss(self, _: object, batch: Any) -> Tensor:
        """Run `train_step` as far as its backward pass. Keras's own may run on, which gives the metrics."""
        losses: list[Tensor] = []
        is_redoing = self._controller.state.replayer.is_redoing

        def found(loss: Tensor) -> None:
            losses.append(loss)
            if self._is_custom or not is_redoing:
                raise _LossFound

        def update(*_: object, **__: object) -> None:
            if not losses:
                raise _LossFound

        with ExitStack() as stack, suppress(_LossFound):
            stack.enter_context(_losses_sent_to(found))
            for optimizer in self._optimizers:
                face = self._faces.get(id(optimizer))
                stack.callback(wrap(optimizer, "apply" if face else "step", update))
                if face and face.loss_scale:
                    stack.callback(wrap(optimizer, "scale_loss", lambda _, loss: loss))
            for parameter in self._controller.components.parameters():  # which the step clears
                stack.callback(setattr, parameter, "grad", parameter.grad)
            if is_redoing and self._metrics_before:
                stack.callback(MetricValues(self._model).restore)
                self._metrics_before.restore()
            self._view(batch, self._model.train_step)
            self._metrics_kept = MetricValues(self._model)
        return losses[0]


class _Thread(threading.local):
    #: Takes the loss of a step that is run again, in place of its backward pass.
    take_loss: Callable[[Tensor], None] | None = None


_thread = _Thread()


@contextmanager
def _losses_sent_to(take: Callable[[Tensor], None]) -> Iterator[None]:
    _thread.take_loss = take
    try:
        yield
    finally:
        _thread.take_loss = None


def _backward(backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
    root = tensors[0] if isinstance(tensors, (list, tuple)) and len(tensors) == 1 else tensors
    if isinstance(root, Tensor) and not in_backward_pass():
        if _thread.take_loss:
            return _thread.take_loss(root)
        for run in () if own_calls.depth else _PATCHES.listeners():
            if run.controller.phases.thread == threading.get_ident() and run.controller.step.batch:
                return run.backward(partial(backward, tensors, *args, **kwargs), root)
    return backward(tensors, *args, **kwargs)


# It is installed after the guard's own patch, and so is called before it.
_PATCHES: PatchGroup[GuardedModel] = PatchGroup("keras", backward=around_eagerly(_backward))
