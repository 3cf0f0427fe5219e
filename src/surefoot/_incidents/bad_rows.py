"""Counts how many steps each row has spoiled."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import fields, replace
from typing import Any

from surefoot._incidents.incident import Incident
from surefoot._records import Row
from surefoot._records.rows import most_frequent_first

_STORED = [field.name for field in fields(Row) if field.name != "sample"]


class BadRows:
    """Rows with their `failures`, in the order of their first. Those of two datasets are kept apart."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._rows: dict[Hashable, Row] = {}
        #: The failures by index alone, whatever the dataset.
        self.counts: dict[int, int] = {}
        for row in rows:
            self.add(row, row.failures or 1)

    def add(self, row: Row, failures: int = 1) -> None:
        known = self._rows.get(row.key)
        if known and row.id is None and row.preview is None:
            row = known  # what was read of it earlier is still true
        self._rows[row.key] = replace(row, sample=None, failures=failures + self.failures_of(row))
        if row.index is not None:
            self.counts[row.index] = self.counts.get(row.index, 0) + failures

    def failures_of(self, row: Row) -> int:
        known = self._rows.get(row.key)
        return known.failures or 0 if known else 0

    def most_common(self) -> list[Row]:
        return most_frequent_first(self)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows.values())

    def __len__(self) -> int:
        return len(self._rows)


def rows_of(incident: Incident) -> list[Row]:
    """Return the rows that spoiled an incident's step, each once. A warning spoils none, and may be of other data."""
    if (diagnosis := incident.diagnosis) is None or incident.kind == "warning":
        return []
    return list({row.key: replace(row, failures=None) for row in diagnosis.rows}.values())


def count_rows(incidents: Iterable[Incident]) -> BadRows:
    """Count the steps that each row spoiled. Several ranks may have saved the same step."""
    return BadRows({(each.step, row.key): row for each in incidents for row in rows_of(each)}.values())


def row_to_json(row: Row) -> dict[str, Any]:
    """Return the fields that are known, but for the row's place in one step's batch."""
    return {name: value for name in _STORED if (value := getattr(row, name)) is not None}
