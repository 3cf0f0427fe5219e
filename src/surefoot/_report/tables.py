"""The words and tables that the terminal and the page share, as plain text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from surefoot._incidents import Incident, count_rows
from surefoot._records import Diagnosis, RootCause, TensorSummary
from surefoot._records.rows import row_counts, times
from surefoot._records.text import counted, numbered
from surefoot._report.contents import Contents

_MAX_BAD_ROWS = 50
_ACTIONS = {
    "drop": "dropped samples",
    "skip": "skipped",
    "rollback": "rolled back",
    "stop": "stopped",
    "warn": "warned",
    "record": "recorded",
}
_CAUSES = {"batch": "this batch", "model": "the model's state", "transient": "did not happen again"}
_UNEXPLAINED = {True: "not known", False: "not reproduced", None: "not replayed"}


class Table(NamedTuple):
    """Rows of text under their headings."""

    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]


def tally(incidents: Sequence[Incident]) -> str:
    """Count the saved incidents by kind: "3 faults, 1 spike"."""
    counts = Counter(incident.kind for incident in incidents)
    return ", ".join(counted(n, kind) for kind, n in counts.items()) or "no incidents"


def overview(groups: Sequence[Sequence[Incident]]) -> Table:
    """One row for each incident and its repeats."""
    rows = [
        (
            f"{first.step} and {len(repeats)} more" if repeats else str(first.step),
            first.kind,
            _ACTIONS[first.action],
            first.root_cause.kind.replace("_", " ") if first.root_cause else "",
            _origin(first),
            _numbers(_indices_of([first, *repeats]), 6),
            _numbers(first.diagnosis.samples, 6) if first.diagnosis and not repeats else "",
        )
        for first, *repeats in groups
    ]
    return table_of(("Step", "Kind", "Action", "Cause", "Origin", "Dataset rows", "Samples"), rows)


def cause_name(cause: RootCause) -> str:
    """Return "learning rate (confirmed)"."""
    return cause.kind.replace("_", " ") + " (confirmed)" * cause.confirmed


def repeats(group: Sequence[Incident], contents: Contents) -> str | None:
    """Say when an incident happened again, and on which rows. Those are counted over unsaved incidents too."""
    if len(group) == 1:
        return None
    text = f"The same {group[0].kind} at {numbered('step', [incident.step for incident in group[1:]])}"
    rows = count_rows(group)
    in_all = [replace(row, failures=max(contents.bad_rows.failures_of(row), rows.failures_of(row))) for row in rows]
    return f"{text}. In all: {'dataset ' * bool(rows.counts)}{row_counts(in_all)}." if rows else f"{text}."


def bad_rows(contents: Contents) -> Table:
    """The rows that spoiled the most steps."""
    rows = [
        (
            f"{row.place}, {times(row.failures or 1)}",
            "" if row.base_index is None else str(row.base_index),
            "" if row.id is None else str(row.id),
            row.preview or "",
            row.dataset or "",
        )
        for row in contents.bad_rows.most_common()[:_MAX_BAD_ROWS]
    ]
    if (more := len(contents.bad_rows) - _MAX_BAD_ROWS) > 0:
        rows.append((f"and {more:,} more: see surefoot show --csv", "", "", "", ""))
    return table_of(("Failures", "Row under the Subset", "Id", "Contents", "Dataset"), rows)


def facts(incident: Incident) -> dict[str, str]:
    """What is known of an incident, by label."""
    diagnosis = incident.diagnosis or Diagnosis()
    known = {
        "Phase": diagnosis.phase,
        "Operation": diagnosis.op,
        "Module": diagnosis.module,
        "Batch entry": diagnosis.path,
        "Tensor": diagnosis.tensor,
        "Dataset rows": _numbers(diagnosis.dataset_indices, 200),
        "Samples": _numbers(diagnosis.samples, 200),
        "Samples dropped": incident.dropped or None,
        "Comes from": diagnosis.cause and _CAUSES[diagnosis.cause],
        "Reproduced": "no" if diagnosis.reproduced is False else None,
        "Began at step": incident.onset,
        "Rolled back to step": incident.restored_step,
        "Ranks": None if incident.ranks == [0] else ", ".join(map(str, incident.ranks)),
        "Folder": incident.directory and incident.directory.name,
    }
    return {label: str(value) for label, value in known.items() if value not in (None, "")}


def spread(diagnosis: Diagnosis, *, with_source: bool = True) -> Table:
    """The operations that carried the bad value from its origin to the harm."""
    rows = [
        (
            hop.op,
            hop.phase,
            f"{hop.bad:,} of {hop.total:,}",
            hop.module or "",
            f"{PurePath(hop.location.filename).name}:{hop.location.lineno}" if hop.location else "",
            hop.location.source if hop.location and with_source else "",
        )
        for hop in diagnosis.spread
    ]
    return table_of(("Operation", "Phase", "Bad values", "Module", "Line", "Source"), rows)


def tensors(summaries: Sequence[TensorSummary]) -> Table:
    """Each tensor's state and the range of its finite values."""
    rows = [(s.name, s.status, str(list(s.shape)), s.dtype, _number(s.minimum), _number(s.maximum)) for s in summaries]
    return table_of(("Tensor", "State", "Shape", "Type", "Minimum", "Maximum"), rows)


def by_health(diagnosis: Diagnosis) -> tuple[list[TensorSummary], list[TensorSummary]]:
    """Return the tensors that are bad or unreadable, and the finite ones."""
    suspect = [s for s in diagnosis.tensors if s.bad or s.error]
    return suspect, [s for s in diagnosis.tensors if not (s.bad or s.error)]


def table_of(headings: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> Table:
    """Leave out the columns that are empty throughout."""
    used = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    return Table(tuple(headings[c] for c in used), [tuple(row[c] for c in used) for row in rows])


def _origin(incident: Incident) -> str:
    diagnosis = incident.diagnosis
    if incident.root_cause and incident.root_cause.names and not (diagnosis and diagnosis.phase):
        return incident.root_cause.names[0]
    if diagnosis is None or (incident.kind != "fault" and not diagnosis.phase):
        return "" if incident.onset is None else f"began at step {incident.onset}"
    if diagnosis.phase == "input":
        return f"batch {diagnosis.path or ''}".strip()
    if diagnosis.phase in ("parameter", "optimizer") and diagnosis.tensor:
        return diagnosis.tensor
    if diagnosis.filename:
        return f"{diagnosis.op or 'code'} at {PurePath(diagnosis.filename).name}:{diagnosis.lineno}"
    return diagnosis.op or _UNEXPLAINED[diagnosis.reproduced]


def _indices_of(incidents: Sequence[Incident]) -> list[int]:
    return sorted({index for each in incidents if each.diagnosis for index in each.diagnosis.dataset_indices or ()})


def _numbers(numbers: Sequence[int] | None, limit: int) -> str:
    numbers = numbers or []
    more = f" and {len(numbers) - limit:,} more" if len(numbers) > limit else ""
    return ", ".join(map(str, numbers[:limit])) + more


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"
