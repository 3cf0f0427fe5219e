"""Counts the steps that each dataset row has spoiled."""

from dataclasses import replace
from typing import Any

from surefoot._records import Diagnosis


class BadSamples:
    """`counts` maps a dataset index to its number of failed steps."""

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}

    def count(self, diagnosis: Diagnosis) -> Diagnosis:
        """Count one step against the diagnosis's rows, and return it with their totals."""
        for index in diagnosis.dataset_indices or ():
            self.counts[index] = self.counts.get(index, 0) + 1
        rows = (row if row.index is None else replace(row, failures=self.counts[row.index]) for row in diagnosis.rows)
        return replace(diagnosis, rows=tuple(rows))

    def state_dict(self) -> dict[str, Any]:
        return {str(index): count for index, count in self.counts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = {int(index): count for index, count in state.items()}
