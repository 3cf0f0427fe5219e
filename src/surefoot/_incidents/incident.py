"""The record of one thing that went wrong, and what the guard did about it."""

import html
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from surefoot._records import Diagnosis, Reading
from surefoot._records.paths import short_path
from surefoot._records.text import printable

if TYPE_CHECKING:
    from torch import optim

    from surefoot._tensors.unwrapped import Models

Kind = Literal["fault", "divergence", "spike"]
Action = Literal["skip", "rollback", "stop", "warn", "record"]


@dataclass(kw_only=True)
class Incident:
    """A fault, a divergence or a spike, and the guard's action. Steps count from 0, skipped ones too."""

    step: int
    kind: Kind
    action: Action
    #: The headline: "Step 412 skipped: the loss is NaN. The model is unchanged."
    message: str
    #: The ranks on which a fault began; [0] in a single process.
    ranks: list[int] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    #: The step at which a divergence or a spike began.
    onset: int | None = None
    #: After a rollback, the step before which the restored snapshot was taken.
    restored_step: int | None = None
    #: The steps that led up to it, oldest first.
    history: tuple[Reading, ...] = field(default=(), repr=False)
    #: The folder that it is saved in.
    directory: Path | None = None

    def replay(
        self,
        model: "Models",
        loss_fn: Callable[[Any, Any], Any],
        *,
        optimizer: "optim.Optimizer | None" = None,
        batch: Any = None,
    ) -> Diagnosis | None:
        """Diagnose the step again from its saved state, and return None if it is now healthy.

        `loss_fn(model, batch)` returns the loss. A fault in the update needs `optimizer`, and an incident
        saved without its batch needs `batch`. The model, the optimizer and the random generators are left as
        they were. Raises `IncidentError` for a missing or damaged file, or a model with other parameters.
        """
        from surefoot._incidents.replay import replay  # imports torch

        return replay(self, model, loss_fn, optimizer, batch)

    def __str__(self) -> str:
        details = [str(self.diagnosis)] if self.diagnosis else []
        details = [text for text in details if text.lower() not in self.message.lower()]
        if self.directory:
            details.append(f"Saved to {short_path(self.directory)}")
        return printable("\n".join([self.message, *(textwrap.indent(text, "  ") for text in details)]))

    def _repr_html_(self) -> str:
        headline = f"<p><strong>{html.escape(printable(self.message))}</strong></p>"
        place = f"<p>Saved to {html.escape(printable(short_path(self.directory)))}</p>" if self.directory else ""
        return f"<div>{headline}{self.diagnosis._repr_html_() if self.diagnosis else ''}{place}</div>"
