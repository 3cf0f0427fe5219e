"""A callback's guard: its options, and its state, which goes from one run to the next and into checkpoints."""

import logging
import textwrap
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import Any

from surefoot._errors import TrainingDiverged
from surefoot._guard import Guard
from surefoot._incidents import Incident, from_json, to_json, without_batch_values
from surefoot._records.text import printable

logger = logging.getLogger("surefoot")

_MAX_INCIDENTS_PER_ENTRY = 5


@dataclass
class Checkpoints:
    """Which of a run's checkpoints were written during trouble. The fields are stored in them."""

    last_good: str | None = None
    troubled: list[str] = field(default_factory=list)
    latest_is_troubled: bool = False

    def note(self, path: str, *, healthy: bool) -> None:
        self.troubled = [other for other in self.troubled if other != path] + [path] * (not healthy)
        self.last_good, self.latest_is_troubled = path if healthy else self.last_good, not healthy

    def advice(self) -> str:
        if self.last_good is None:
            return "No good checkpoint is known."
        return printable(f"The last good checkpoint is {self.last_good}.")


class Attachment:
    """Between runs it holds no model and no hook, so the callback can be copied and pickled."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.guard: Guard | None = None
        self.incidents: list[Incident] = []
        self.checkpoints = Checkpoints()
        self._state: dict[str, Any] = {}
        #: Whether the state was loaded for the next run; if not, the framework's step at which it was left.
        self._loaded, self._left_at = False, 0
        self._was_healthy = self._may_stop = self._is_first_rank = True
        self._last_logged: Incident | None = None

    def attach(self, guard: Guard, step: int, *, is_first_rank: bool) -> None:
        """Take the guard of a run that is about to take the given step."""
        self.guard, self._is_first_rank = guard, is_first_rank
        if self._state and (self._loaded or 0 < step == self._left_at):
            self._load(guard, self._state, resumed=self._loaded)
        else:
            self.checkpoints = Checkpoints()
        self.incidents, self._loaded = guard.incidents, False

    def detach(self, step: int, *, may_stop: bool) -> None:
        """Remove the guard. A run that starts at this very step carries its state on."""
        if self.guard:
            self.guard.close()
            self._state, self._left_at, self._was_healthy = self._whole_state(), step, self.healthy
            self.guard, self._may_stop = None, may_stop

    @property
    def healthy(self) -> bool:
        return self.guard.healthy if self.guard else self._was_healthy

    def refuse_empty_run(self) -> None:
        """Raise if no step has updated the model, since the framework would report success."""
        counts = self._whole_state()["counts"]
        if self._may_stop and 0 < counts["steps"] <= counts["skips"] + counts["rollbacks"]:
            incident = next((each for each in reversed(self.incidents) if each.kind != "warning"), None)
            raise TrainingDiverged(f"Every step was skipped, so the model has not been trained.\n{incident}", incident)

    def has_new_incidents(self) -> bool:
        return bool(self.incidents) and self.incidents[-1] is not self._last_logged

    def take_incident_text(self) -> str:
        """Return the incidents since the last call, indented so that a logger that renders Markdown shows text."""
        new = list(takewhile(lambda incident: incident is not self._last_logged, reversed(self.incidents)))
        self._last_logged = new[0] if new else self._last_logged
        shown = [incident for incident in new if incident.action != "record"][:_MAX_INCIDENTS_PER_ENTRY]
        return textwrap.indent("\n\n".join(str(without_batch_values(each)) for each in reversed(shown)), "    ")

    def state_dict(self) -> dict[str, Any]:
        """Checkpoints and trainer_state.json get published, so this holds nothing from the data."""
        state = self._whole_state()
        incidents = [to_json(without_batch_values(from_json(each))) for each in state.get("incidents", ())]
        return state and state | {"incidents": incidents}

    def _whole_state(self) -> dict[str, Any]:
        state = self.guard.state_dict() if self.guard else self._state
        return state and state | {"checkpoints": asdict(self.checkpoints)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.guard:
            self._load(self.guard, state, resumed=True)
        else:
            self.incidents = [from_json(incident) for incident in state.get("incidents", ())]
            self.checkpoints = Checkpoints(**state.get("checkpoints", {}))
            self._state, self._loaded = state, True

    def _load(self, guard: Guard, state: dict[str, Any], *, resumed: bool) -> None:
        guard.load_state_dict(state)
        self._last_logged = guard.incidents[-1] if guard.incidents else None
        if resumed:
            self.checkpoints = Checkpoints(**state.get("checkpoints", {}))
            if self.checkpoints.latest_is_troubled and self._is_first_rank:
                logger.warning(
                    "This run resumes a checkpoint from a time when it was not healthy. %s", self.checkpoints.advice()
                )
