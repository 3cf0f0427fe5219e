"""Importing Lightning under both of its names, without changing where its messages go."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


@contextmanager
def keeping_messages() -> Iterator[None]:
    """Wrap the import of both packages, and leave the logger and warning class with the one that the program uses.

    Each claims them when it is imported, so a level or a filter that was set for the other would stop working.
    """
    imported = [package for package in _PACKAGES if package in sys.modules]
    yield
    if len(imported) < len(_PACKAGES):
        from lightning_utilities.core import rank_zero

        used = sys.modules[f"{(imported or _PACKAGES)[0]}.utilities.rank_zero"]
        rank_zero.log = logging.getLogger(used.__name__)
        rank_zero.rank_zero_deprecation_category = used.LightningDeprecationWarning
