"""Words, keeps, saves and logs incidents."""

import logging
from collections import deque
from typing import Any

from surefoot._guard.options import Options
from surefoot._incidents import Incident, IncidentStore, Scene, from_json, to_json
from surefoot._records import Reading
from surefoot._tensors.ranks import Ranks

logger = logging.getLogger("surefoot")

_HISTORY_STEPS = 300
_MAX_INCIDENTS = 1000
# Most of an incident's size is its history, which the saved folder keeps in any case.
_INCIDENTS_WITH_HISTORY = 20
# A fault that begins on all of a thousand ranks is not worth a thousand folders.
_MAX_SAVING_RANKS = 8

_LEVELS = {"record": logging.INFO, "stop": logging.ERROR}
_VERBS = {"skip": "Step {} skipped", "stop": "Training stopped at step {}", "rollback": "Step {} rolled back"}


def headline(step: int, action: str, harm: str | None, *sentences: str) -> str:
    return " ".join([f"{_VERBS.get(action, 'Step {}').format(step)}: {harm}.", *filter(None, sentences)])


class Journal:
    """A run's latest readings, its incidents, and how often each action was taken."""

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
        self.readings: deque[Reading] = deque(maxlen=_HISTORY_STEPS)
        self.incidents: list[Incident] = []
        self.counts = dict.fromkeys(("steps", "faults", "skips", "rollbacks", "divergences", "spikes"), 0)

    def record(self, incident: Incident, scene: Scene | None = None) -> None:
        incident.history = tuple(self.readings)
        for name in (f"{incident.kind}s", f"{incident.action}s"):
            if name in self.counts:
                self.counts[name] += 1
        self.incidents.append(incident)
        if len(self.incidents) > _INCIDENTS_WITH_HISTORY:
            self.incidents[-_INCIDENTS_WITH_HISTORY - 1].history = ()
        if len(self.incidents) > _MAX_INCIDENTS:
            del self.incidents[_MAX_INCIDENTS // 2]  # the first ones, which were replayed, tell the most
        speakers = incident.ranks[:_MAX_SAVING_RANKS] or self._ranks.members[:1]
        if self._store and self._ranks.rank in speakers:
            self._store.save(incident, scene)
        if self._ranks.rank == speakers[0]:
            logger.log(_LEVELS.get(incident.action, logging.WARNING), "%s", incident)

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": dict(self.counts),
            "readings": [list(reading) for reading in self.readings],
            "incidents": [to_json(incident) for incident in self.incidents],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = dict(state["counts"])
        self.readings = deque((Reading(*reading) for reading in state["readings"]), maxlen=_HISTORY_STEPS)
        self.incidents[:] = map(from_json, state["incidents"])
