"""Gives a replay the random numbers that its step had."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from surefoot._compat.dispatch import Call
from surefoot._compat.hooks import other_threads_may_draw
from surefoot._state.rng import RNGState

_thread = threading.local()


@contextmanager
def drawing_from(state: RNGState) -> Iterator[None]:
    """Start from a state, and leave the global generators as they were.

    Another thread that draws meanwhile would get the same numbers twice. So beside one, they are never set: torch's
    operations on the CPU get a generator of their own, and other draws simply go on.
    """
    now, outer = RNGState.capture(), getattr(_thread, "generator", None)
    _thread.generator = torch.Generator() if other_threads_may_draw() else None
    try:
        start_from(state)
        yield
    finally:
        if _thread.generator is None:
            now.restore()
        _thread.generator = outer


def start_from(state: RNGState) -> None:
    if (generator := getattr(_thread, "generator", None)) is None:
        state.restore()
    else:
        generator.set_state(state.cpu)


def with_own_generator(call: Call) -> Call:
    generator = getattr(_thread, "generator", None)
    return call if generator is None else call.with_generator(generator)
