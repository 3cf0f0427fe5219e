"""Finds out, on first use, whether the private API that a feature needs is there."""

import logging
from collections.abc import Callable
from functools import cached_property

logger = logging.getLogger("surefoot")


class Feature:
    """Is true if `probe` runs without an error. Otherwise it is false, and warns once.

    `probe` touches all the private API that the feature needs. `without` says what the user loses.
    """

    def __init__(self, probe: Callable[[], object], *, without: str) -> None:
        self._probe, self._without = probe, without

    @cached_property
    def is_on(self) -> bool:
        """After the first time this is a plain attribute, so code that runs in every step reads it."""
        try:
            self._probe()
        except Exception as error:
            logger.warning("%s A private API that it needs has changed: %r", self._without, error)
            return False
        return True

    def __bool__(self) -> bool:
        return self.is_on

    def require(self) -> None:
        """Raise if the feature is off, for a call that has no other purpose."""
        if not self:
            raise RuntimeError(f"{self._without} A private API that it needs has changed in this version of torch.")
