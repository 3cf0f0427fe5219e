"""Finds out, on first use, whether the private API that a feature needs is there."""

import logging
from collections.abc import Callable

logger = logging.getLogger("surefoot")


class Feature:
    """Is true if `probe` runs without an error. Otherwise it is false, and warns once.

    `probe` touches all the private API that the feature needs. `without` says what the user loses.
    """

    def __init__(self, probe: Callable[[], object], *, without: str) -> None:
        self._probe, self._without = probe, without
        self._available: bool | None = None

    def __bool__(self) -> bool:
        if self._available is None:
            try:
                self._probe()
                self._available = True
            except Exception as error:
                self._available = False
                logger.warning("%s A private API that it needs has changed: %r", self._without, error)
        return self._available

    def require(self) -> None:
        """Raise if the feature is off, for a call that has no other purpose."""
        if not self:
            raise RuntimeError(f"{self._without} A private API that it needs has changed in this version of torch.")
