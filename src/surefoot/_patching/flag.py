"""Tells the program's calls from those that surefoot makes, such as a replay's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _OwnCalls(threading.local):
    """While a thread is inside `with own_calls:`, every patch and hook passes its calls straight on."""

    depth = 0
    #: Whether kernels that end the process on a NaN are still kept from one, since nothing else checks them.
    screens = False

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1

    @contextmanager
    def with_screens(self) -> Iterator[None]:
        self.screens = True
        try:
            yield
        finally:
            self.screens = False


own_calls = _OwnCalls()
