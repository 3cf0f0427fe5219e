"""How a whole run is going, or went."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from surefoot._records.totals import Totals

Outcome = Literal["healthy", "warned", "recovered", "lost"]

#: The longest time between two writes of a running run's record.
WRITE_SECONDS = 30


class Checkpoint(NamedTuple):
    """A checkpoint, and how many steps had been taken when it was saved."""

    path: str
    step: int


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """Holds nothing from the data, and none of the script's arguments."""

    id: str
    #: The `id` of the run whose checkpoint this one went on from. Its counts include that run's.
    resumes: str | None = None
    #: The model and its optimizers.
    name: str
    script: str
    host: str
    #: "running" until the run has ended or is lost.
    verdict: Literal["running", Outcome]
    #: The verdict if the run had ended when this was written, and what it rests on.
    outcome: Outcome
    reason: str | None = None
    has_ended: bool
    steps: int = 0
    updates: int = 0
    skips: int = 0
    rollbacks: int = 0
    warnings: int = 0
    dropped_samples: int = 0
    #: 0 where it is not known.
    rows_seen: int = 0
    last_good_checkpoint: str | None = None
    checkpoint_step: int | None = None
    #: Above 1 for a process's many healthy runs, which share a record.
    runs: int = 1
    started_at: datetime
    written_at: datetime

    @property
    def totals(self) -> Totals:
        return Totals(self.dropped_samples, self.rows_seen, self.updates, self.steps)
