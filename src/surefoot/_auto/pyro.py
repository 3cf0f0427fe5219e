"""Pyro builds its optimizers only after its first backward pass, so the step that leads there is followed apart."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from surefoot._failures import ignoring_failures
from surefoot._patching import PatchGroup, around


def _step(step: Callable[..., Any], svi: Any, *args: Any, **kwargs: Any) -> Any:
    if (optimizers := getattr(svi.optim, "optim_objs", None)) is None or optimizers:
        return step(svi, *args, **kwargs)
    with ExitStack() as stack:
        first = None
        with ignoring_failures():  # surefoot cannot load here, which is reported for the first optimizer
            from surefoot._auto.first_pass import FirstPass

            for session in PATCHES.listeners()[:1]:
                first = stack.enter_context(FirstPass(session.options))
        loss = step(svi, *args, **kwargs)
    if first:  # some are schedulers
        first.raise_if_unguarded([getattr(each, "optimizer", each) for each in optimizers.values()])
    return loss


PATCHES: PatchGroup[Any] = PatchGroup("pyro", step=around(_step))
