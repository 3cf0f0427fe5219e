"""Keeps from the user the warnings that only the guard's own work gives, such as a replay on other inputs."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class _OnThisThread:
    """Stands for a filter's pattern."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, _: str) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def warnings_ignored() -> Iterator[None]:
    """`catch_warnings` would silence other threads too, and have Python repeat the warnings that it has given once."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", _OnThisThread(), Warning, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):  # the step has reset the filters
            filters.remove(entry)
