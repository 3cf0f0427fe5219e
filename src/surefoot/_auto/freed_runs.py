"""Explains a run whose function has returned on a NaN loss, before its guard goes with its optimizers."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from surefoot._guard import StepController
from surefoot._guard.guard import observers
from surefoot._guard.hooks import Hooks


@contextmanager
def explaining_freed_runs() -> Iterator[None]:
    observers.append(_guard_built)
    try:
        yield
    finally:
        observers.remove(_guard_built)


def _guard_built(hooks: Hooks) -> None:
    """The latest finalizer runs first, so these come before the one that drops the guard's recording."""
    for optimizer in hooks.controller.components.optimizers:
        weakref.finalize(optimizer, _optimizer_freed, weakref.ref(hooks.controller)).atexit = False


def _optimizer_freed(reference: "weakref.ref[StepController]") -> None:
    if (controller := reference()) and not (controller.closed or controller.components.optimizers):
        controller.errors.endings.explain_left_loop()
