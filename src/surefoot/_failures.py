"""Tells a failure of surefoot's own work, which must not reach the program, from an error that was meant for it."""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


def failures() -> tuple[type[Exception], ...]:
    """Write `except failures():` to catch any error but one from a signal handler, such as a trial's time limit."""
    handlers = (getattr(each, "func", each) for each in map(signal.getsignal, signal.valid_signals()))
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return () if any(frame.f_code in codes for frame, _ in traceback.walk_tb(sys.exc_info()[2])) else (Exception,)


@contextmanager
def ignoring_failures() -> Iterator[None]:
    try:
        yield
    except failures():
        pass
