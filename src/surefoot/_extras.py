"""Imports on first use, and says how to install an optional dependency that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from surefoot._versions import check_version

_FRAMEWORKS = {"huggingface": ("transformers", "accelerate"), "lightning": ("lightning",)}


class MissingExtra(ModuleNotFoundError):
    """An optional dependency is not installed."""


def load(name: str) -> ModuleType:
    """Import a module for a package's `__getattr__`, where Python takes an AttributeError for a missing name."""
    try:
        return import_module(name)
    except AttributeError as error:
        raise ImportError(f"{name} failed to import: AttributeError: {error}", name=name) from error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that the named extra provides. A framework's version is checked first."""
    try:
        for package in _FRAMEWORKS.get(extra, ()):
            check_version(package, import_module(package).__version__)
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("surefoot"):
            raise
        raise MissingExtra(
            f"This needs {error.name}, which is not installed. "
            f'Install "surefoot[{extra}] @ git+<its URL>", or in a clone run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
