"""The exceptions that surefoot raises."""

from typing import Any


class TrainingDiverged(RuntimeError):
    """Training cannot go on. `incident` is the `Incident` that ended it, or None if a schedule did."""

    def __init__(self, message: str, incident: Any = None) -> None:
        super().__init__(message)
        self.incident = incident


class NonFiniteError(ValueError):
    """A value holds NaN or infinity.

    `path` is its dotted place in the tree, `index` and `value` are those of its first bad element, and
    `nan`, `posinf` and `neginf` count its bad elements.
    """

    def __init__(
        self,
        message: str,
        *,
        path: str = "",
        index: tuple[int, ...] = (),
        value: complex = float("nan"),
        nan: int = 0,
        posinf: int = 0,
        neginf: int = 0,
    ) -> None:
        super().__init__(message)
        self.path, self.index, self.value = path, index, value
        self.nan, self.posinf, self.neginf = nan, posinf, neginf


class GradientCheckError(AssertionError):
    """A gradient check did not pass. `report` is its `GradientReport`."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class IncidentError(ValueError):
    """A stored incident cannot be opened or replayed."""


class UsageError(Exception):
    """Bad input to a command, which prints the message and exits with status 2."""
