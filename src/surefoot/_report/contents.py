"""What there is to show of a folder: its runs, its incidents with their repeats grouped, and its bad rows."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from surefoot._errors import IncidentError
from surefoot._incidents import BadRows, Incident, load_readable, read_listing, read_runs, repeat_key
from surefoot._records import RunRecord
from surefoot._records.run import WRITE_SECONDS, Outcome


class Contents(NamedTuple):
    """`errors` are those of the files that could not be opened."""

    incidents: Sequence[Incident]
    bad_rows: BadRows = BadRows()
    errors: Sequence[IncidentError] = ()
    #: Oldest first.
    runs: Sequence[RunRecord] = ()

    @property
    def is_unreadable(self) -> bool:
        return bool(self.errors) and not (self.incidents or self.runs)

    def as_shown(self) -> "Contents":
        """Return them with every step counted as in the messages."""
        return self._replace(incidents=list(map(_renumbered, self.incidents)))

    @property
    def groups(self) -> list[list[Incident]]:
        """Each incident, followed by its repeats. A repeat with a new root cause starts a group of its own."""
        groups: list[list[Incident]] = []
        latest: dict[Hashable, list[Incident]] = {}
        for incident in self.incidents:
            key = repeat_key(incident)
            if key is not None and key in latest and _cause(incident) in (None, _cause(latest[key][0])):
                latest[key].append(incident)
            else:
                latest[key] = [incident]
                groups.append(latest[key])
        return groups

    @property
    def main(self) -> Incident | None:
        """The incident whose root cause matters most: what stopped the run, or the latest divergence or fault."""
        explained = [incident for incident in reversed(self.incidents) if incident.root_cause]
        return max(
            explained, key=lambda i: (i.action == "stop", i.kind == "divergence", i.kind == "fault"), default=None
        )


def read_folder(directory: Path) -> Contents:
    """Return what opens. Raises `IncidentError` if the folder itself does not."""
    saved, errors = load_readable(directory)
    incidents = [incident for _, incident in saved]
    (rows, row_errors), (runs, run_errors) = read_listing(directory, incidents), read_runs(directory)
    return Contents(incidents, rows, errors + row_errors + run_errors, _with_other_ranks(runs, saved))


def _with_other_ranks(runs: list[RunRecord], saved: list[tuple[str, Incident]]) -> list[RunRecord]:
    """Add to a verdict what only another rank than the record's has seen, where just one run was going on then."""
    for time, incident in saved:
        outcome: Outcome = "lost" if incident.action == "stop" else "warned"
        if incident.ranks and 0 not in incident.ranks and (outcome == "lost" or incident.kind == "warning"):
            then = [at for at, run in enumerate(runs) if _was_running(run, time)]
            if len(then) == 1 and (run := runs[then[0]]).outcome not in ("lost", outcome):
                verdict = outcome if run.has_ended or outcome == "lost" else run.verdict
                runs[then[0]] = replace(run, verdict=verdict, outcome=outcome, reason=incident.message)
    return runs


def _was_running(run: RunRecord, time: str) -> bool:
    """A rank may take a while to explain a fault, and the first rank to write."""
    return run.started_at.isoformat() <= time <= (run.written_at + timedelta(seconds=WRITE_SECONDS)).isoformat()


def _renumbered(incident: Incident) -> Incident:
    shift, layers = incident.first_step_number, incident.layers
    return replace(
        incident,
        step=incident.shown_step,
        first_step_number=0,
        onset=None if incident.onset is None else incident.onset + shift,
        restored_step=None if incident.restored_step is None else incident.restored_step + shift,
        history=tuple(metrics._replace(step=metrics.step + shift) for metrics in incident.history),
        layers=layers and replace(layers, steps=tuple(step + shift for step in layers.steps)),
    )


def _cause(incident: Incident) -> str | None:
    return incident.root_cause.kind if incident.root_cause else None
