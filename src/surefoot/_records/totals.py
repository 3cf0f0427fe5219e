"""How much of a run's data and how many of its steps were used."""

from collections.abc import Sequence
from typing import NamedTuple


class Totals(NamedTuple):
    """`rows_seen` is 0 where it is not known."""

    dropped_samples: int = 0
    rows_seen: int = 0
    updates: int = 0
    steps: int = 0

    @classmethod
    def of_all(cls, runs: Sequence["Totals"]) -> "Totals":
        """Add up several runs. Their rows are known only if those of each run that dropped some are."""
        total = cls(*map(sum, zip(*runs, strict=True)))
        return total if all(run.rows_seen >= run.dropped_samples for run in runs) else total._replace(rows_seen=0)

    def __str__(self) -> str:
        """Return "43 of 1,920 rows dropped; 30 of 30 updates made"."""
        updates = f"{_share(self.updates, self.steps, 'update')} made"
        if not self.dropped_samples:
            return updates
        return f"{_share(self.dropped_samples, self.rows_seen, 'row')} dropped; {updates}"


def _share(part: int, whole: int, noun: str) -> str:
    text = f"{part:,} of {whole:,}" if whole >= part else f"{part:,}"
    return f"{text} {noun}{'s' * (max(part, whole) != 1)}"
