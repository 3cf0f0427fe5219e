"""Keeps a replay from launching a CUDA graph, whose kernels write to the run's memory unseen and unchecked."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from surefoot._compat.compiler import around_eagerly
from surefoot._patching import PatchGroup
from surefoot._replay.trials import ReplayRefused


@contextmanager
def graphs_refused() -> Iterator[None]:
    """Raise `ReplayRefused` where this thread would launch one, as a module from `make_graphed_callables` does."""
    unsubscribe = _PATCHES.subscribe(threading.current_thread()) if torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        if unsubscribe:
            unsubscribe()


def _launch(launch: Callable[..., None], *args: Any) -> None:
    if threading.current_thread() in _PATCHES.listeners():
        raise ReplayRefused("the step runs in a CUDA graph")
    launch(*args)


_PATCHES: PatchGroup[threading.Thread] = PatchGroup("replay", launch_graph=around_eagerly(_launch))
