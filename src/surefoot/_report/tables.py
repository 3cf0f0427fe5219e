"""The words and tables that the terminal and the page share, as plain text."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from surefoot._incidents import Incident
from surefoot._records import Diagnosis, Location, TensorSummary

_ACTIONS = {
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
    """Count by kind: "3 faults, 1 spike"."""
    counts = Counter(incident.kind for incident in incidents)
    return ", ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in counts.items()) or "no incidents"


def overview(incidents: Sequence[Incident]) -> Table:
    """One row for each incident."""
    rows = [(str(i.step), i.kind, _ACTIONS[i.action], _origin(i), _samples(i.diagnosis, 6)) for i in incidents]
    return _table(("Step", "Kind", "Action", "Origin", "Samples"), rows)


def facts(incident: Incident) -> dict[str, str]:
    """What is known of an incident, by label."""
    diagnosis = incident.diagnosis or Diagnosis()
    known = {
        "Phase": diagnosis.phase,
        "Operation": diagnosis.op,
        "Module": diagnosis.module,
        "Batch entry": diagnosis.path,
        "Tensor": diagnosis.tensor,
        "Samples": _samples(diagnosis, 200),
        "Cause": diagnosis.cause and _CAUSES[diagnosis.cause],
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
            *_line(hop.location, with_source),
        )
        for hop in diagnosis.spread
    ]
    return _table(("Operation", "Phase", "Bad values", "Module", "Line", "Source"), rows)


def tensors(summaries: Sequence[TensorSummary]) -> Table:
    """Each tensor's state and the range of its finite values."""
    rows = [(s.name, s.status, str(list(s.shape)), s.dtype, _number(s.minimum), _number(s.maximum)) for s in summaries]
    return _table(("Tensor", "State", "Shape", "Type", "Least", "Greatest"), rows)


def by_health(diagnosis: Diagnosis) -> tuple[list[TensorSummary], list[TensorSummary]]:
    """Return the tensors that are bad or unreadable, and the finite ones."""
    suspect = [s for s in diagnosis.tensors if s.bad or s.error]
    return suspect, [s for s in diagnosis.tensors if not (s.bad or s.error)]


def _table(headings: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> Table:
    """Leave out the columns that are empty throughout."""
    used = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    return Table(tuple(headings[c] for c in used), [tuple(row[c] for c in used) for row in rows])


def _origin(incident: Incident) -> str:
    if (diagnosis := incident.diagnosis) is None:
        return "" if incident.onset is None else f"began at step {incident.onset}"
    if diagnosis.phase == "input":
        return f"batch {diagnosis.path or ''}".strip()
    if diagnosis.phase in ("parameter", "optimizer") and diagnosis.tensor:
        return diagnosis.tensor
    if diagnosis.filename:
        return f"{diagnosis.op or 'code'} at {PurePath(diagnosis.filename).name}:{diagnosis.lineno}"
    return diagnosis.op or _UNEXPLAINED[diagnosis.reproduced]


def _samples(diagnosis: Diagnosis | None, limit: int) -> str:
    samples = (diagnosis and diagnosis.samples) or []
    more = f" and {len(samples) - limit:,} more" if len(samples) > limit else ""
    return ", ".join(map(str, samples[:limit])) + more


def _line(location: Location | None, with_source: bool) -> tuple[str, str]:
    if location is None:
        return "", ""
    return f"{PurePath(location.filename).name}:{location.lineno}", location.source if with_source else ""


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"
