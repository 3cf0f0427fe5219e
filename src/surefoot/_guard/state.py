"""What the guard remembers from step to step, and its form in a checkpoint."""

import math
from dataclasses import asdict
from multiprocessing.util import Finalize
from typing import Any
from weakref import ref

from torch.optim import Optimizer

from surefoot._alerts.alerts import Alerts
from surefoot._checks import Checks
from surefoot._checks.spike_window import SpikeWindow
from surefoot._detect import Detector
from surefoot._errors import TrainingDiverged
from surefoot._guard.policy import SkipCounter
from surefoot._incidents.log import IncidentLog
from surefoot._options import Options
from surefoot._records import StepMetrics
from surefoot._recovery import LRBackoff, Recovery
from surefoot._replay import Replayer
from surefoot._state.components import TrainingComponents

_VERSION, _READABLE_VERSIONS = 3, (1, 2, 3)
_REQUIRED = {"counts", "readings", "incidents", "tally", "replays_used", "detector", "unseen", "rate", "recovery"}
# After a harmful update has landed, the loss has this long to show it.
_STEPS_TO_SETTLE = 20
_IDLE_STEPS = 20


class GuardState:
    """The incidents, the counters, what is normal for this run, and the snapshots."""

    def __init__(self, components: TrainingComponents, options: Options) -> None:
        self._components = components
        self.log = IncidentLog(options, components.ranks)
        self.log.name = type(components.model).__name__
        self.log.note_frozen(components.model)
        self._alerts = Alerts(options, self.log, is_first_rank=components.ranks.leads)
        # For a guard that is never closed. Unlike `weakref.finalize`, this also runs when a forked worker ends.
        self._closing = Finalize(self, self.log.close, exitpriority=0)
        self.counts = self.log.counts
        self.replayer = Replayer(components, is_enabled=options.replays > 0)
        self.checks = Checks(components, options, self.replayer)
        self.skips = SkipCounter()
        self.replays_used = 0
        self.detector = Detector()
        self.lr_backoff = LRBackoff(components, options.rewarm_steps)
        self.recovery = Recovery(components, options, self.detector, self.lr_backoff) if options.rolls_back else None
        self._last_used: dict[ref[Optimizer], int] = {}
        self.followed: ref[Optimizer] | None = None
        #: A stop that has been decided and not yet raised.
        self.stop: TrainingDiverged | None = None
        #: The step during which a loaded state was saved, which the detector has yet to see.
        self.unseen: StepMetrics | None = None

    @property
    def spike_has_just_landed(self) -> bool:
        for incident in reversed(self.log.incidents):
            if incident.step < self.counts["steps"] - _STEPS_TO_SETTLE or incident.restored_step is not None:
                break
            if (incident.kind, incident.action) == ("spike", "warn"):
                return True
        return False

    @property
    def healthy(self) -> bool:
        latest = self.log.incidents[-1] if self.log.incidents else None
        just_stopped = latest is not None and latest.action == "stop" and latest.step + 1 >= self.counts["steps"]
        return not (just_stopped or self.skips.in_a_row or self.detector.unsettled or self.spike_has_just_landed)

    def follows(self, optimizer: Optimizer) -> bool:
        """Note an update, and return whether the history follows its optimizer: the first of those that are in use.

        Each optimizer may have a loss of its own.
        """
        self._last_used[ref(optimizer)] = now = self.counts["steps"]
        known = map(ref, self._components.optimizers)
        first = next(each for each in known if self._last_used.get(each, -math.inf) >= now - _IDLE_STEPS)
        if self.followed not in (None, first):
            self.detector.reset()
        self.followed = first
        return optimizer is first()

    def close(self) -> None:
        self._closing.cancel()
        self.log.close()

    def raise_if_stopped(self) -> None:
        stop, self.stop = self.stop, None
        if stop:
            raise stop

    def forget_normal_levels(self) -> None:
        self.detector.reset()
        self._forget_history()
        if self.recovery:
            self.recovery.reset_at = self.counts["steps"]

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            **self.log.state_dict(),
            "tally": asdict(self.skips),
            "replays_used": self.replays_used,
            "detector": self.detector.state_dict(),
            "unseen": self.unseen and list(self.unseen),
            "rate": self.lr_backoff.state_dict(),
            "recovery": self.recovery.state_dict() if self.recovery else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) not in _READABLE_VERSIONS:
            raise ValueError(
                "this is not the state of a guard: it has no format version"
                if version is None
                else f"the guard's state has format version {version!r}, and this surefoot reads 1 to {_VERSION}"
            )
        if missing := _REQUIRED - state.keys():
            raise ValueError(f"the guard's state is incomplete: it lacks {', '.join(sorted(missing))}")
        self.log.load_state_dict(state)
        self.skips = SkipCounter(state["tally"]["in_a_row"], list(state["tally"]["recent"]))
        self.replays_used = state["replays_used"]
        self.detector.load_state_dict(state["detector"])
        self.unseen = state["unseen"] and StepMetrics(*state["unseen"])
        self.stop = None
        self._components.resumed_at = self.counts["steps"] if self.log.updates else None
        self.lr_backoff.load_state_dict(state["rate"])
        if self.recovery:
            self.recovery.load_state_dict(state["recovery"], self.counts["steps"])
        self._forget_history()
        history = self.checks.history_of(None)
        for metrics in self.log.history:  # so that a spike right after a resume is seen
            history.spikes.judge(metrics, metrics.grad_norm, history.trend)
        if self.detector.baseline.opening:
            history.trend.follow(self.detector)

    def _forget_history(self) -> None:
        self.checks.forget_normal_levels()
        for history in list(self.checks.histories.values()):
            history.spikes = SpikeWindow()
