"""Acts on a finished step: counts it, applies the policy, rolls back, and records what was done."""

from dataclasses import asdict
from typing import Any

from surefoot._detect import Detector, Event
from surefoot._errors import TrainingDiverged
from surefoot._guard.episode import Trouble
from surefoot._guard.explaining import logged_failure
from surefoot._guard.journal import Journal, headline
from surefoot._guard.options import Options
from surefoot._guard.policy import Tally, decide_fault
from surefoot._guard.rate import RateLimiter
from surefoot._guard.recovery import Recovery
from surefoot._guard.run import Run
from surefoot._guard.window import Fault, Item, Window
from surefoot._incidents import Incident, Scene
from surefoot._records import Reading

_STATE_VERSION = 1


class Verdicts:
    """Everything that the guard remembers from step to step. All ranks call each method together."""

    def __init__(self, run: Run, options: Options) -> None:
        self._run, self._options = run, options
        self.journal = Journal(options, run.ranks)
        self.detector = Detector()
        self.rate = RateLimiter(run.optimizers[0], options.rewarm_steps)
        self.recovery = Recovery(run, options, self.detector, self.rate) if options.rolls_back else None
        self.tally = Tally()
        self.replays_used = 0
        #: A stop that has been decided and not yet raised.
        self.stop: TrainingDiverged | None = None
        #: The step during which a loaded state was saved, which the detector has yet to see.
        self._unseen: Reading | None = None

    @property
    def step(self) -> int:
        """The number of the step that is running, or about to."""
        return self.journal.counts["steps"]

    def prepare_step(self) -> None:
        """Catch up with a loaded state, raise a stop that is waiting, and take a snapshot if one is due."""
        if reading := self._unseen:
            self._unseen = None
            self._healthy(reading)
        self.raise_if_stopped()
        if self.recovery and not self.tally.in_a_row:
            self.recovery.snapshot_if_due(self.step, self.state_dict)

    def conclude(self, window: Window, *, together: bool) -> None:
        """Act on a step. Without `together` the other ranks may be elsewhere, so nothing is rolled back."""
        window.concluded = True
        if window.fault:
            self.journal.readings.extend(filter(None, [window.reading]))
            self._faulty(window.fault, self._scene(window.items[window.fault.item]), together)
        elif window.updated and window.reading:
            self._healthy(window.reading)
        elif not window.reached and window.reading and window.reading.loss is not None:
            self.tally.in_a_row = 0
        self.journal.counts["steps"] += 1

    def conclude_late(self, window: Window) -> None:
        """Act on a fault in values that were observed after their step was over."""
        assert window.fault
        window.fault.applied, window.reading = self.step > 0, None
        self.journal.counts["steps"] = max(self.step - 1, 0)
        self.conclude(window, together=True)

    def reset_detector(self) -> None:
        self.detector.reset()
        if self.recovery:
            self.recovery.reset_at = self.step

    def _healthy(self, reading: Reading) -> None:
        self.tally.in_a_row = 0
        self.rate.count_update()
        self.journal.readings.append(reading)
        if reading.loss is None or self._options.on_divergence == "ignore":
            return
        if event := self.detector.update(reading.step, reading.loss, reading.grad_norm):
            self._rise(event)

    def _scene(self, item: Item) -> Scene | None:
        with logged_failure():
            if (batch := item.batch) and batch.recoverable():
                data = batch.data_of(batch.recover())
                return Scene(data, batch.random_state, self._run.model, self._run.optimizers)
        return None

    def _faulty(self, fault: Fault, scene: Scene | None, together: bool) -> None:
        step = self.step
        self.tally.count(step)
        action, reason = decide_fault(self._options, self.tally, damaged=fault.damaged, applied=fault.applied)
        incident = Incident(
            step=step, kind="fault", action=action, message="", ranks=fault.ranks, diagnosis=fault.diagnosis
        )
        outcome = _state_after(fault)
        if action == "rollback" and not together:
            incident.action = "skip"  # the next fault will go over the limit again
        elif action == "rollback":
            streak = step - self.tally.in_a_row + 1
            in_a_row = fault.damaged or self.tally.in_a_row > self._options.max_consecutive_skips
            onset = streak if in_a_row else self.tally.recent[0]
            restored = self._roll_back(incident, onset, "damage" if fault.damaged else "skips")
            outcome = f"{restored} {outcome}" if incident.restored_step is None else restored
        harm = fault.diagnosis.harm
        if self._run.ranks.size > 1:
            harm = f"on {_name_ranks(fault.ranks)}, {harm}"
        incident.message = headline(step, incident.action, harm, reason, outcome)
        self._record(incident, scene if incident.restored_step is None else None)

    def _rise(self, event: Event) -> None:
        incident = Incident(step=event.step, kind="spike", action="record", message="", onset=event.onset)
        harm, outcome = f"the loss spiked to {event.loss:.4g} from {event.baseline:.4g}", ""
        if event.kind == "divergence":
            policy = self._options.on_divergence
            assert policy != "ignore"
            incident.kind, incident.action = "divergence", policy
            if policy == "rollback":
                outcome = self._roll_back(incident, event.onset, "divergence")
            elif policy == "warn":
                outcome = 'Training goes on; on_divergence="rollback" would go back and try again.'
            harm = f"the loss has diverged since step {incident.onset}, from {event.baseline:.4g} to {event.loss:.4g}"
        incident.message = headline(incident.step, incident.action, harm, outcome)
        self._record(incident)

    def _roll_back(self, incident: Incident, onset: int, trouble: Trouble) -> str:
        assert self.recovery
        outcome = self.recovery.roll_back(incident.step, onset, self.journal.readings, trouble)
        incident.onset, incident.restored_step = outcome.onset, outcome.restored_step
        if not outcome.can_go_on:
            incident.action = "stop"
        self.tally = Tally()
        return outcome.sentence

    def _record(self, incident: Incident, scene: Scene | None = None) -> None:
        self.journal.record(incident, scene)
        if incident.action == "stop":
            self.stop = TrainingDiverged(str(incident), incident)

    def raise_if_stopped(self) -> None:
        stop, self.stop = self.stop, None
        if stop:
            raise stop

    def restore_latest(self) -> int | None:
        assert self.recovery
        if (state := self.recovery.restore_latest()) is None:
            return None
        self.load_state_dict(state)
        return self.step

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": _STATE_VERSION,
            **self.journal.state_dict(),
            "tally": asdict(self.tally),
            "replays_used": self.replays_used,
            "detector": self.detector.state_dict(),
            "unseen": self._unseen and list(self._unseen),
            "rate": self.rate.state_dict(),
            "recovery": self.recovery.state_dict() if self.recovery else None,
        }

    def state_after(self, window: Window) -> dict[str, Any]:
        """Return the state as of the end of a step that has been judged but is not over yet."""
        state = self.state_dict()
        state["counts"]["steps"] += 1
        if window.fault:
            tally = Tally(self.tally.in_a_row, self.tally.recent)
            tally.count(self.step)
            state["tally"] = asdict(tally)
            state["counts"]["faults"] += 1
            state["counts"]["skips"] += 1
        elif window.updated and window.reading:
            state["unseen"] = list(window.reading)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != _STATE_VERSION:
            raise ValueError(
                "this is not the state of a guard: it has no format version"
                if version is None
                else f"the guard's state has format version {version!r}, and this surefoot reads {_STATE_VERSION}"
            )
        if missing := self.state_dict().keys() - state.keys():
            raise ValueError(f"the guard's state is incomplete: it lacks {', '.join(sorted(missing))}")
        self.journal.load_state_dict(state)
        self.tally = Tally(state["tally"]["in_a_row"], list(state["tally"]["recent"]))
        self.replays_used = state["replays_used"]
        self.detector.load_state_dict(state["detector"])
        self._unseen = state["unseen"] and Reading(*state["unseen"])
        self.stop = None
        self.rate.load_state_dict(state["rate"])
        if self.recovery:
            self.recovery.load_state_dict(state["recovery"], self.step)


def _state_after(fault: Fault) -> str:
    if fault.damaged:
        return "The state is damaged: resume from a checkpoint, and do not save this model."
    if fault.applied:
        return "An update of this step had been applied before that was known; its results are finite."
    return "The model is unchanged."


def _name_ranks(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"ranks {', '.join(map(str, ranks))}" if len(ranks) <= 8 else f"{len(ranks)} ranks"
