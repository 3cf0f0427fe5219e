"""The two ways to drive the engine from a plain loop: around its body, or in place of it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.optim import LBFGS
from torch.optim.lr_scheduler import ReduceLROnPlateau

from surefoot._guard.engine import Engine
from surefoot._tensors.losses import checked_loss

T = TypeVar("T")


class Watch(Generic[T]):
    """An iterable whose every item is one guarded iteration."""

    def __init__(self, engine: Engine, iterable: Iterable[T]) -> None:
        self._engine, self._iterable = engine, iterable

    def __getattr__(self, name: str) -> Any:
        """Pass on the loader's own attributes, such as `dataset`, or a progress bar's `set_postfix`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def __iter__(self) -> Iterator[T]:
        engine, numbered, current = self._engine, isinstance(self._iterable, enumerate), None
        try:
            for item in self._iterable:
                engine.begin(item, numbered=numbered)
                current = engine.item
                yield item
                if engine.end():
                    yield from engine.repeat()
                engine.conclude()
            if engine.finish():
                yield from engine.repeat()
            engine.conclude()
        except BaseException:
            # A break or an exception in the body arrives here when the iterator is let go, which may be late.
            if engine.item is current:
                engine.abandon()
            raise


class SizedWatch(Watch[T]):
    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]


def guarded_step(engine: Engine, batch: T, loss_fn: Callable[[Any, T], Tensor], max_norm: float | None) -> Tensor:
    """Run one whole step and return its loss."""

    def loss_of(batch: T) -> Tensor:
        return checked_loss(loss_fn(engine.run.given_model, batch))

    engine.begin(batch)
    try:
        loss = _update(engine, lambda: loss_of(batch), max_norm)
        if engine.end():
            engine.explain(loss_of)
    except BaseException:
        engine.abandon()
        raise
    engine.conclude()
    return loss.detach()


def _update(engine: Engine, compute_loss: Callable[[], Tensor], max_norm: float | None) -> Tensor:
    run, scaler = engine.run, engine.run.scaler

    def closure() -> Tensor:
        for optimizer in run.optimizers:
            optimizer.zero_grad()
        loss = compute_loss()
        engine.observe("loss", loss)
        (scaler.scale(loss) if scaler else loss).backward()
        if max_norm is not None:
            for optimizer in run.optimizers if scaler else ():
                scaler.unscale_(optimizer)  # type: ignore[union-attr]
            nn.utils.clip_grad_norm_(run.parameters(), max_norm)
        return loss

    loss = closure()
    for optimizer in run.optimizers:
        if isinstance(optimizer, LBFGS):
            known = [loss]  # its first evaluation has just been made
            optimizer.step(lambda known=known: known.pop() if known else closure())
        elif scaler:
            scaler.step(optimizer)
        else:
            optimizer.step()
    if scaler:
        scaler.update()
    for scheduler in run.schedulers:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
    return loss
