"""The two adapters for a plain loop: around its body, or in place of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from surefoot._compat.deepspeed import LossScale
from surefoot._guard.controller import StepController
from surefoot._state.optimizer import parameters_of
from surefoot._tensors.losses import checked_loss

T = TypeVar("T")


class Watch(Generic[T]):
    """An iterable whose every item is one guarded iteration."""

    def __init__(self, controller: StepController, iterable: Iterable[T]) -> None:
        self._controller, self._iterable = controller, iterable

    def __getattr__(self, name: str) -> Any:
        """Pass on the loader's own attributes, such as `dataset`, or a progress bar's `set_postfix`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def __iter__(self) -> Iterator[T]:
        controller, batch = self._controller, None
        numbered = isinstance(self._iterable, enumerate)
        try:
            for item in self._iterable:
                batch = controller.batches.started(item[1] if numbered else item)  # type: ignore[index]
                yield item
                controller.batches.ended()
                controller.state.raise_if_stopped()
            controller.batches.data_ended()
            controller.state.raise_if_stopped()
        except BaseException:
            # A break or an exception in the body arrives here when the iterator is let go, which may be late.
            if controller.step.delimited and controller.step.batch in (batch, None):
                controller.batches.loop_left()
            raise


class SizedWatch(Watch[T]):
    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]


def guarded_step(
    controller: StepController, batch: T, loss_fn: Callable[[Any, T], Tensor], max_grad_norm: float | None
) -> Tensor:
    """Run one whole step and return its loss."""
    components = controller.components
    optimizers, scaler = components.optimizers, components.scaler
    if components.zero or isinstance(scaler, LossScale):
        raise ValueError("guard.step cannot drive a DeepSpeed engine. Call engine.backward and engine.step as usual.")

    def closure() -> Tensor:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = checked_loss(loss_fn(components.given_model, batch))
        controller.passes.observed("loss", loss)
        backward(loss, optimizers, scaler, unscale=max_grad_norm is not None)
        clip(optimizers, max_grad_norm)
        return loss

    controller.batches.started(batch, loss_fn, divisors=(1,))
    try:
        loss = closure()
        first = [loss]  # LBFGS starts with the evaluation that has just been made
        closures = {each: lambda: first.pop() if first else closure() for each in optimizers if isinstance(each, LBFGS)}
        if update(optimizers, scaler, closures, for_schedulers=bool(components.given_schedulers)):
            step_schedulers(components.given_schedulers)
    except BaseException as error:
        controller.errors.ends_run(error)
        controller.batches.loop_left()
        raise
    controller.batches.ended()
    controller.state.raise_if_stopped()
    return loss.detach()


# The parts of a training step, which `Guard.step` and the Trainer share.


def backward(loss: Tensor, optimizers: Sequence[Optimizer], scaler: GradScaler | None, *, unscale: bool) -> None:
    (scaler.scale(loss) if scaler else loss).backward()
    if scaler and unscale:
        for optimizer in optimizers:
            scaler.unscale_(optimizer)


def clip(optimizers: Sequence[Optimizer], norm: float | None, value: float | None = None) -> None:
    if norm is not None:
        nn.utils.clip_grad_norm_([p for optimizer in optimizers for p in parameters_of(optimizer)], norm)
    if value is not None:
        nn.utils.clip_grad_value_([p for optimizer in optimizers for p in parameters_of(optimizer)], value)


def update(
    optimizers: Sequence[Optimizer], scaler: GradScaler | None, closures: Mapping[Any, Any], *, for_schedulers: bool
) -> bool:
    """Step the optimizers and the scaler. Return whether schedulers should follow: not if the scaler dropped it."""
    for optimizer in optimizers:
        if optimizer in closures:
            optimizer.step(closures[optimizer])
        elif scaler:
            scaler.step(optimizer)
        else:
            optimizer.step()
    if scaler is None:
        return for_schedulers
    scale = scaler.get_scale() if for_schedulers else 0.0  # reading it syncs
    scaler.update()
    return for_schedulers and scaler.get_scale() >= scale


def step_schedulers(schedulers: Sequence[Any]) -> None:
    for scheduler in schedulers:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
