"""Tells the program's calls from those that surefoot makes, such as a replay's."""

import threading


class _OwnCalls(threading.local):
    """While a thread is inside `with own_calls:`, every patch and hook passes its calls straight on."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


own_calls = _OwnCalls()
