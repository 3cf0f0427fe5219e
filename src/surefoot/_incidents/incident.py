"""The record of one thing that went wrong and of what the guard did about it, and its form as versioned JSON."""

from __future__ import annotations

import html
import json
import re
import textwrap
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import TypeAdapter

from surefoot._errors import IncidentError
from surefoot._incidents.versioned import validated
from surefoot._records import Diagnosis, LayerHistory, RootCause, StepMetrics
from surefoot._records.diagnosis import as_html, as_text
from surefoot._records.text import printable, short_path

if TYPE_CHECKING:
    from torch import nn, optim

    from surefoot._state.modules import Models
    from surefoot._state.rng import RNGState

#: Later versions only added fields, a kind and an action, so earlier ones are read with the defaults.
VERSION = 3

Kind = Literal["fault", "divergence", "spike", "warning"]
Action = Literal["drop", "skip", "rollback", "stop", "warn", "record"]


class StepCapture(NamedTuple):
    """The state from before a step. `batch` is the handed batch or a recording's inputs, or None."""

    batch: Any
    rng_state: RNGState
    model: nn.Module
    optimizers: Sequence[optim.Optimizer] = ()


@dataclass(kw_only=True)
class Incident:
    """A fault, divergence, loss spike or warning, and the guard's action. Steps count from 0, skipped ones too."""

    step: int
    kind: Kind
    action: Action
    #: The headline: "Step 412 skipped: the loss is NaN. The model is unchanged."
    message: str
    #: The ranks on which a fault began; [0] in a single process.
    ranks: list[int] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    #: None if the evidence does not settle it.
    root_cause: RootCause | None = None
    #: The step at which a divergence or a spike began.
    onset: int | None = None
    #: After a rollback, the step before which the restored snapshot was taken.
    restored_step: int | None = None
    #: How many samples the step was applied without.
    dropped: int = 0
    #: What messages add to a step, so that they count as the trainer does.
    first_step_number: int = 0
    #: The steps that led up to it, oldest first.
    history: tuple[StepMetrics, ...] = field(default=(), repr=False)
    layers: LayerHistory | None = field(default=None, repr=False)
    #: The folder that it is saved in.
    directory: Path | None = None

    @property
    def shown_step(self) -> int:
        """The step as the trainer counts it."""
        return self.step + self.first_step_number

    def replay(
        self,
        model: Models,
        loss_fn: Callable[[Any, Any], Any],
        *,
        optimizer: optim.Optimizer | None = None,
        batch: Any = None,
    ) -> Diagnosis | None:
        """Diagnose the step again from its saved state, and return None if it is now healthy.

        `loss_fn(model, batch)` returns the loss. A fault in the update needs `optimizer`, and an incident
        saved without its batch needs `batch`. The model, the optimizer and the RNG state are left as
        they were. A repeat of a fault uses the weights that were saved with the first, with a warning if its own
        were different. Raises `IncidentError` for a missing or damaged file, or a model with other parameters.
        """
        from surefoot._incidents.replay import replay  # imports torch

        if self.kind != "fault":
            reason = f"it was a {self.kind}, and only a fault has one step to blame"
        elif self.directory is None or not self.directory.exists():
            reason = "it was not saved, or its folder has been deleted"
        else:
            in_update = self.diagnosis is not None and self.diagnosis.phase == "optimizer"
            return replay(self.directory, self.step, model, loss_fn, optimizer, batch, in_update=in_update)
        raise IncidentError(f"Cannot replay step {self.shown_step}: {reason}.")

    def __str__(self) -> str:
        details = [as_text(self.diagnosis or Diagnosis(), self.root_cause), self._saved_to]
        return printable("\n".join([self.message, *(textwrap.indent(text, "  ") for text in details if text)]))

    def _repr_html_(self) -> str:
        headline, saved_to = (html.escape(printable(text)) for text in (self.message, self._saved_to))
        details = as_html(self.diagnosis or Diagnosis(), self.root_cause)
        return f"<div><strong><p>{headline}</p></strong>{details}{saved_to and f'<p>{saved_to}</p>'}</div>"

    @property
    def _saved_to(self) -> str:
        return f"Saved to {short_path(self.directory)}" if self.directory else ""


def repeat_key(incident: Incident) -> Hashable | None:
    """Return what repeats of one fault or loss spike share, whatever their rows. None for what is never grouped."""
    if incident.kind not in ("fault", "spike") or incident.action in ("stop", "rollback"):
        return None
    found = incident.diagnosis or Diagnosis()
    path = found.path and re.sub(r"\.\d+\b", "", found.path)  # without the sample's place in a list
    return incident.kind, incident.action, found.phase, found.op, found.filename, found.lineno, path, found.tensor


_SCHEMA = TypeAdapter(Incident)


def to_json(incident: Incident) -> dict[str, Any]:
    """Return the incident as plain values. Non-finite numbers become "NaN", "Infinity" and "-Infinity"."""
    fields = json.dumps(_SCHEMA.dump_python(incident), default=str)
    return {"version": VERSION, **json.loads(fields, parse_constant=str)}


def from_json(data: dict[str, Any]) -> Incident:
    """The inverse of `to_json`. Raises `IncidentError` for another version or a field of the wrong type."""
    return validated(data, _SCHEMA, VERSION, "an incident")
