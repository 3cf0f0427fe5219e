"""Says how to install an optional dependency that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtra(ModuleNotFoundError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that the named extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs {error.name}, which is not installed. "
            f'Install "surefoot[{extra}] @ git+<its URL>", or in a clone run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
