"""Gradient checks at the end of a run's phases, for any framework's callback to build on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch import nn

from surefoot._compat.python import add_note
from surefoot._errors import GradientCheckError
from surefoot._gradients.check import check_gradients
from surefoot._gradients.options import CheckOptions, as_names
from surefoot._gradients.report import GradientReport
from surefoot._tensors.losses import LossFunction

logger = logging.getLogger("surefoot")

_MODES = ("train", "validation", "test")


@dataclass(eq=False)
class PhaseChecks(CheckOptions):
    """Runs `check_gradients` in the chosen `modes`: "train", "validation" and "test"; none given means all.

    It holds only options and plain records, so it can be copied and pickled.
    """

    modes: str | Sequence[str] = ()
    #: The mode and the report of each check so far.
    reports: list[tuple[str, GradientReport]] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        self.modes = as_names("modes", self.modes or _MODES)
        if unknown := [mode for mode in self.modes if mode not in _MODES]:
            raise ValueError(f"modes must be among {', '.join(map(repr, _MODES))}, not {unknown[0]!r}.")
        super().__post_init__()

    def _check_batch(self, mode: str, model: nn.Module, batch: Any, loss_fn: LossFunction) -> None:
        """Check one batch, if the mode is a chosen one. A report that raises is kept too."""
        if mode not in self.modes:
            return
        options = {option.name: getattr(self, option.name) for option in fields(CheckOptions)}
        try:
            report = check_gradients(model, batch, loss_fn, **options)
        except GradientCheckError as error:
            self.reports.append((mode, error.report))
            add_note(error, f"Checked at the end of the {mode} phase.")
            raise
        self.reports.append((mode, report))
        logger.info("Gradient check at the end of the %s phase: %s.", mode, report.verdict)
