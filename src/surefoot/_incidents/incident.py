"""The record of one thing that went wrong, and what the guard did about it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from surefoot._records import Diagnosis, Reading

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
