"""Counts, keeps, saves and logs one run's incidents."""

import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from torch import nn

from surefoot._distributed.ranks import Ranks
from surefoot._incidents.bad_rows import BadRows, row_to_json, rows_of
from surefoot._incidents.incident import Action, Incident, Kind, StepCapture, from_json, to_json
from surefoot._incidents.live_record import LiveRecord
from surefoot._incidents.outcome import judge
from surefoot._incidents.redaction import without_contents, without_previews
from surefoot._incidents.repeats import Repeats
from surefoot._incidents.store import IncidentStore
from surefoot._options import Options
from surefoot._patching import ignore
from surefoot._records import Checkpoint, Row, RunRecord, StepMetrics, Totals

logger = logging.getLogger("surefoot")

_HISTORY_STEPS = 300
_MAX_INCIDENTS = 1000
# Most of an incident's size is its history, which the saved folder keeps in any case.
_INCIDENTS_WITH_HISTORY = 20
# A fault that begins on all of a thousand ranks is not worth a thousand folders.
_MAX_SAVING_RANKS = 8
# Nearly every step may drop samples. Beyond the first and the latest, only their rows and their number are kept.
_DROPS_SAVED, _LATEST_DROPS = 10, 100

_COUNTS = ("steps", "faults", "skips", "rollbacks", "divergences", "spikes", "dropped_samples")
_LEVELS = {"record": logging.INFO, "stop": logging.ERROR}


class Listener(Protocol):
    def recorded(self, incident: Incident, times: int, *, is_speaker: bool) -> None:
        """`times` counts the incidents like it, and `is_speaker` says whether this rank logs it."""

    def run_lost(self) -> None:
        """The run has gone past the limits on skips."""

    def run_ended(self) -> None: ...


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
        self.bad_samples = BadRows()
        self.first_step_number = 0
        self._repeats = Repeats()
        #: The model and its optimizers.
        self.name = ""
        self._live = LiveRecord(options.directory if ranks.leads else None, self._as_record)
        #: Is set at the first incident, unless the run's record has been asked for before.
        self.keeps_record = False
        self.has_ended = False
        #: The class of the error that ended the run, or its exit code, and the steps before it.
        self.ended_by: tuple[str, int] | None = None
        #: A weak reference: this log outlives its guard, and the user's function may hold the model.
        self.listener: Callable[[], Listener | None] = lambda: None
        #: Whether an update has landed in this process. None until an optimizer has been asked for one.
        self.has_updated: bool | None = None
        self.is_lost = False
        #: Is called when one of those two changes.
        self.on_change: Callable[[IncidentLog], None] = ignore
        #: Says why the guard has had to leave the run alone.
        self.unguarded: str | None = None
        #: The latest checkpoint that was saved while the run was healthy, where a trainer has reported one.
        self.checkpoint: Checkpoint | None = None

    @property
    def totals(self) -> Totals:
        return Totals(self.counts["dropped_samples"], self.rows_seen, self.updates, self.counts["steps"])

    def note_update(self, *, landed: bool) -> None:
        if not self.has_updated and landed is not self.has_updated:
            self.has_updated = landed
            self._live.write(if_changed=True)
            self.on_change(self)

    def note_lost(self, is_lost: bool) -> None:
        if is_lost != self.is_lost:
            self.is_lost = is_lost
            self.on_change(self)
            if is_lost and (listener := self.listener()):
                listener.run_lost()

    def note_error(self, error: BaseException) -> None:
        """Take in an exception that ends the run. Lightning raises a subclass of SystemExit on SIGTERM."""
        if type(error) not in (SystemExit, GeneratorExit):
            self.ended_by = type(error).__name__, self.counts["steps"]
        elif code := getattr(error, "code", None):
            self.ended_by = f"exit code {code if isinstance(code, int) else 1}", self.counts["steps"]
        self._live.write(if_changed=True)

    def note_checkpoint(self, path: str | os.PathLike[str], *, is_good: bool) -> None:
        """One that is not good, or has been deleted, is forgotten."""
        path = str(path) if "://" in str(path) else os.path.abspath(path)
        if is_good:
            self.checkpoint = Checkpoint(path, self.counts["steps"])
        elif self.checkpoint and self.checkpoint.path == path:
            self.checkpoint = None
        self._live.write(if_changed=True)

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
        is_routine = incident.action == "drop" and self._repeats.count_of(incident) >= _DROPS_SAVED
        return self._store is not None and self._ranks.rank in self._speakers(incident) and not is_routine

    def _speakers(self, incident: Incident) -> Sequence[int]:
        return incident.ranks[:_MAX_SAVING_RANKS] or self._ranks.members[:1]

    def record(self, incident: Incident, capture: StepCapture | None = None, *, is_news: bool = False) -> None:
        """Add the history to the incident, and to its diagnosis how often each row has failed.

        Unless it `is_news`, a repeat of an earlier incident is logged briefly or not at all.
        """
        incident.first_step_number = self.first_step_number
        incident.history = (*self.history, *incident.history)
        self.count(incident.kind, incident.action)
        self.counts["dropped_samples"] += incident.dropped
        if rows := rows_of(incident):
            self._count_rows(incident, rows)
        self._keep(incident)
        if self._store and self.wants_capture(incident):
            self._store.save(incident, capture)
        times = 1 if is_news else self._repeats.count_of(incident) + 1
        text = str(incident) if is_news else self._repeats.note(incident, rows)
        if is_speaker := self._ranks.rank == self._speakers(incident)[0]:
            if self._store and rows:
                self._store.note_rows(incident.step, rows)
            if text:
                logger.log(_LEVELS.get(incident.action, logging.WARNING), "%s", text)
        self.keeps_record = True
        self._live.write(if_changed=True)
        if listener := self.listener():
            listener.recorded(incident, times, is_speaker=is_speaker)

    def close(self) -> None:
        """Make the run's record final. It may be called again."""
        self.has_ended = True
        self._live.write()
        if listener := self.listener():
            listener.run_ended()

    def _as_record(self) -> RunRecord | None:
        """Return None if there is nothing to keep. Another thread may call this."""
        if not (self.keeps_record and (self.incidents or self.has_updated is not None)):
            return None
        counts, checkpoint = self.counts, self.checkpoint
        if checkpoint and not ("://" in checkpoint.path or os.path.exists(checkpoint.path)):
            checkpoint = None
        outcome, reason = judge(self)
        return self._live.record(
            self.name,
            outcome,
            reason=reason,
            has_ended=self.has_ended,
            steps=counts["steps"],
            updates=self.updates,
            skips=counts["skips"],
            rollbacks=counts["rollbacks"],
            warnings=sum(incident.action == "warn" for incident in tuple(self.incidents)),
            dropped_samples=counts["dropped_samples"],
            rows_seen=self.rows_seen,
            last_good_checkpoint=checkpoint.path if checkpoint else None,
            checkpoint_step=checkpoint.step if checkpoint else None,
        )

    def _count_rows(self, incident: Incident, rows: Sequence[Row]) -> None:
        assert incident.diagnosis
        for row in rows:
            self.bad_samples.add(row)
        counted = (replace(row, failures=self.bad_samples.failures_of(row)) for row in incident.diagnosis.rows)
        incident.diagnosis = replace(incident.diagnosis, rows=tuple(counted))

    def _keep(self, incident: Incident) -> None:
        self.incidents.append(incident)
        if len(self.incidents) > _INCIDENTS_WITH_HISTORY:
            older = self.incidents[-_INCIDENTS_WITH_HISTORY - 1]
            older.history, older.layers = (), None
        if len(self.incidents) > _MAX_INCIDENTS:
            # The first and the latest tell the most, and one of many drops the least.
            middle = range(_MAX_INCIDENTS // 2, _MAX_INCIDENTS - _LATEST_DROPS)
            del self.incidents[next((at for at in middle if self.incidents[at].action == "drop"), middle[0])]

    def state_dict(self) -> dict[str, Any]:
        older, latest = self.incidents[:-_LATEST_DROPS], self.incidents[-_LATEST_DROPS:]
        incidents = [each for each in older if each.action != "drop" or each.directory] + latest
        return {
            "counts": dict(self.counts),
            "rows_seen": self.rows_seen,
            "updates": self.updates,
            "readings": [list(metrics) for metrics in self.history],
            "incidents": [to_json(without_previews(incident)) for incident in incidents],
            "bad_samples": {str(index): count for index, count in self.bad_samples.counts.items()},
            "bad_rows": [row_to_json(without_contents(row)) for row in self.bad_samples],
            "run": self._live.latest_id,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = _defaults_for(state) | state
        self.counts.update(dict.fromkeys(_COUNTS, 0) | state["counts"])
        self.rows_seen, self.updates = state["rows_seen"], state["updates"]
        self._live.resume(state["run"])
        self.keeps_record |= bool(state["run"])
        self.history = deque((StepMetrics(*metrics) for metrics in state["readings"]), maxlen=_HISTORY_STEPS)
        self.incidents[:] = map(from_json, state["incidents"])
        self.bad_samples = BadRows(Row(**row) for row in state["bad_rows"])


def _defaults_for(state: dict[str, Any]) -> dict[str, Any]:
    """Return what versions 1 and 2 of the state lack."""
    counts = state["counts"]
    return {
        "rows_seen": 0,
        "updates": max(counts["steps"] - counts["skips"] - counts["rollbacks"], 0),
        "run": None,
        "bad_rows": [{"index": int(index), "failures": n} for index, n in state.get("bad_samples", {}).items()],
    }
