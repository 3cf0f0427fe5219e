"""Counts, keeps, saves and logs one run's incidents."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from surefoot._distributed.ranks import Ranks
from surefoot._incidents.incident import Action, Incident, Kind, StepCapture, from_json, repeat_key, to_json
from surefoot._incidents.redaction import without_previews
from surefoot._incidents.store import IncidentStore
from surefoot._options import Options
from surefoot._patching import ignore
from surefoot._records import Diagnosis, StepMetrics
from surefoot._records.text import printable, row_counts

logger = logging.getLogger("surefoot")

_HISTORY_STEPS = 300
_MAX_INCIDENTS = 1000
# Most of an incident's size is its history, which the saved folder keeps in any case.
_INCIDENTS_WITH_HISTORY = 20
# A fault that begins on all of a thousand ranks is not worth a thousand folders.
_MAX_SAVING_RANKS = 8
_REPEATS_LOGGED = 10
_DROPS_SAVED = 10

_COUNTS = ("steps", "faults", "skips", "rollbacks", "divergences", "spikes", "dropped_samples")
_LEVELS = {"record": logging.INFO, "stop": logging.ERROR}


@dataclass
class _Repeats:
    first_step: int
    count: int = 0
    rows: Counter[int] = field(default_factory=Counter)
    causes: set[str] = field(default_factory=set)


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


class IncidentLog:
    """A run's latest metrics, its incidents, the rows behind them, and how often each action was taken.

    Every rank records the same incidents. Those on which one began save it, and the first of them logs it.
    """

    def __init__(self, options: Options, ranks: Ranks) -> None:
        self._ranks = ranks
        self._store = None
        if options.directory is not None:
            self._store = IncidentStore(
                options.directory,
                max_incidents=options.max_incidents,
                max_bytes=options.max_incident_bytes,
                save_batch=options.save_batch,
                rank=ranks.rank,
            )
        self.history: deque[StepMetrics] = deque(maxlen=_HISTORY_STEPS)
        self.incidents: list[Incident] = []
        self.counts = dict.fromkeys(_COUNTS, 0)
        #: How many samples the steps have had, or 0 if that is not known, and how many updates were applied.
        self.rows_seen = self.updates = 0
        self.bad_samples = BadSamples()
        self.first_step_number = 0
        self._repeats: dict[Hashable, _Repeats] = {}
        #: Whether an update has landed in this process. None until an optimizer has been asked for one.
        self.has_updated: bool | None = None
        self.is_lost = False
        #: Is called when one of those two changes.
        self.on_change: Callable[[IncidentLog], None] = ignore
        #: Says why the guard has had to leave the run alone.
        self.unguarded: str | None = None

    def note_update(self, *, landed: bool) -> None:
        if not self.has_updated and landed is not self.has_updated:
            self.has_updated = landed
            self.on_change(self)

    def note_lost(self, is_lost: bool) -> None:
        if is_lost != self.is_lost:
            self.is_lost = is_lost
            self.on_change(self)

    def count(self, kind: Kind, action: Action) -> None:
        for name in (f"{kind}s", f"{action}s"):
            if name in self.counts:
                self.counts[name] += 1

    def note_frozen(self, model: nn.Module) -> None:
        """Have incidents leave out the frozen weights that stay as they are now."""
        if self._store:
            self._store.note_frozen(model)

    def wants_capture(self, incident: Incident) -> bool:
        """Return whether `record` would save the incident in a folder, and so has a use for its capture."""
        repeats = self._repeats.get(repeat_key(incident))
        is_routine = incident.action == "drop" and repeats is not None and repeats.count >= _DROPS_SAVED
        return self._store is not None and self._ranks.rank in self._speakers(incident) and not is_routine

    def _speakers(self, incident: Incident) -> Sequence[int]:
        return incident.ranks[:_MAX_SAVING_RANKS] or self._ranks.members[:1]

    def record(self, incident: Incident, capture: StepCapture | None = None, *, is_news: bool = False) -> None:
        """Add the history to the incident, and to its diagnosis how often each row has failed.

        Unless it `is_news`, a repeat of an earlier incident is logged briefly or not at all.
        """
        incident.history = tuple(self.history)
        self.count(incident.kind, incident.action)
        self.counts["dropped_samples"] += incident.dropped
        rows: list[int] = []
        if incident.diagnosis and incident.kind != "warning":  # a warning spoils no step, and may be of other data
            incident.diagnosis = self.bad_samples.count(incident.diagnosis)
            rows = incident.diagnosis.dataset_indices or []
        self._keep(incident)
        if self._store and self.wants_capture(incident):
            self._store.save(incident, capture)
        text = str(incident) if is_news else self._text(incident, rows)
        if self._ranks.rank == self._speakers(incident)[0]:
            if self._store and incident.diagnosis and rows:
                self._store.note_rows(incident.step, incident.diagnosis)
            if text:
                logger.log(_LEVELS.get(incident.action, logging.WARNING), "%s", text)

    def close(self) -> None:
        """Bring the totals on disk up to date. A run without incidents writes nothing. It may be called again."""

    def _keep(self, incident: Incident) -> None:
        self.incidents.append(incident)
        if len(self.incidents) > _INCIDENTS_WITH_HISTORY:
            older = self.incidents[-_INCIDENTS_WITH_HISTORY - 1]
            older.history, older.layers = (), None
        if len(self.incidents) > _MAX_INCIDENTS:
            del self.incidents[_MAX_INCIDENTS // 2]  # the first and the latest tell the most

    def _text(self, incident: Incident, rows: list[int]) -> str | None:
        """Return all of an incident that tells something new, and less and less of its repeats."""
        if (key := repeat_key(incident)) is None:
            return str(incident)
        repeats = self._repeats.setdefault(key, _Repeats(incident.step + self.first_step_number))
        causes = {incident.root_cause.kind} if incident.root_cause else set()
        has_new_row = any(row not in repeats.rows for row in rows) and repeats.count < _REPEATS_LOGGED
        is_new = repeats.count == 0 or has_new_row or not causes <= repeats.causes
        repeats.count += 1
        repeats.rows.update(rows)
        repeats.causes |= causes
        if is_new:
            return str(incident)
        if repeats.count > _REPEATS_LOGGED and str(repeats.count).rstrip("0") not in ("1", "2", "5"):
            return None
        text = (
            f"{incident.message}\n  The same {incident.kind} as at step {repeats.first_step}, {repeats.count:,} times"
        )
        text += f" so far: dataset {row_counts(repeats.rows)}." if repeats.rows else " so far."
        if repeats.count == _REPEATS_LOGGED:
            text += " From now on it is logged at 20, 50, 100 times, and so on."
        return printable(text)

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": dict(self.counts),
            "rows_seen": self.rows_seen,
            "updates": self.updates,
            "readings": [list(metrics) for metrics in self.history],
            "incidents": [to_json(without_previews(incident)) for incident in self.incidents],
            "bad_samples": self.bad_samples.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts.update(state["counts"])
        self.rows_seen, self.updates = state.get("rows_seen", 0), state.get("updates", 0)
        self.history = deque((StepMetrics(*metrics) for metrics in state["readings"]), maxlen=_HISTORY_STEPS)
        self.incidents[:] = map(from_json, state["incidents"])
        self.bad_samples.load_state_dict(state.get("bad_samples", {}))  # version 1 has none
