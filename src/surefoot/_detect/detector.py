"""Follows a loss curve and reports its events."""

import math
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any

from surefoot._detect.baseline import Baseline
from surefoot._detect.event import Event, Kind
from surefoot._detect.excursion import Excursion

_STATE_VERSION = 1
_LARGEST_LOSS = 1e300  # beyond this the estimates would overflow, so it counts as infinite
_SETTLING_STEPS, _SETTLING_LEEWAY = 30, 5  # a few calm rows can make a noisy run look quiet
_OVERFLOW_STEPS = 20  # a loss scaler halves its scale at each overflow, so its overflows end sooner


@dataclass(slots=True)
class _Steps:
    """The steps worth remembering. The fields are stored in checkpoints."""

    first: int = 0
    latest: int = 0
    calm: int = 0  # the latest at which nothing looked raised


@dataclass(slots=True)
class _Outage:
    """A stretch of rows with a non-finite value. The fields are stored in checkpoints."""

    first_step: int
    reported: bool = False


class Detector:
    """Tells spikes and divergences from noise, in constant time and memory per step."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget the run so far, as after a change of data or of the loss."""
        self._baseline = Baseline()
        self._steps = _Steps()
        self._excursion: Excursion | None = None
        self._outage: _Outage | None = None

    @property
    def unsettled(self) -> bool:
        """Whether the loss is in a rise that may yet be a divergence, or has been judged one."""
        return self._excursion is not None and self._excursion.is_serious

    def update(self, step: int, loss: float, grad_norm: float | None = None) -> Event | None:
        """Take one step's readings. A rise gives at most one spike and then one divergence."""
        if not abs(loss) < _LARGEST_LOSS:
            return self._non_finite(step, loss, patience=0)
        if grad_norm is None or grad_norm < math.inf:
            self._outage = None
            return self._finite(step, loss, grad_norm or 0.0)
        return self._non_finite(step, loss, patience=_OVERFLOW_STEPS) or self._finite(step, loss, 0.0)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, made of numbers, lists and dicts."""
        return {
            "version": _STATE_VERSION,
            "baseline": asdict(self._baseline),
            "steps": asdict(self._steps),
            "excursion": asdict(self._excursion) if self._excursion else {},
            "outage": asdict(self._outage) if self._outage else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on exactly as the detector that gave this state would have."""
        if (version := state.get("version")) != _STATE_VERSION:
            raise ValueError(f"The detector's state has version {version!r}; this one reads {_STATE_VERSION}.")
        self._baseline = Baseline(**deepcopy(state["baseline"]))
        self._steps = _Steps(**state["steps"])
        self._excursion = Excursion(**state["excursion"]) if state["excursion"] else None
        self._outage = _Outage(**state["outage"]) if state["outage"] else None

    def _finite(self, step: int, loss: float, grad_norm: float) -> Event | None:
        baseline, steps = self._baseline, self._steps
        gap, steps.latest = step - steps.latest, step
        if not baseline.rows:
            if not baseline.opening:
                steps.first = steps.calm = step
            baseline.open(loss)
            return None
        rise = loss - baseline.loss
        if self._excursion is None:
            leeway = _SETTLING_LEEWAY if step - steps.first < _SETTLING_STEPS else 1
            # The gate is never below the noise, so most rows need not wait for it to be worked out.
            if rise <= baseline.noise or rise <= leeway * baseline.gate():
                if rise <= baseline.noise / 2 and not baseline.is_steep(grad_norm):
                    steps.calm = step
                baseline.learn(loss, grad_norm)
                return None
            self._excursion = Excursion(step)
        return self._judge(self._excursion, step, loss, grad_norm, gap)

    def _judge(self, excursion: Excursion, step: int, loss: float, grad_norm: float, gap: int) -> Event | None:
        """Weigh a row of an excursion against the baseline, which stands still until the excursion ends."""
        baseline = self._baseline
        rise, gate = loss - baseline.loss, baseline.gate()
        excursion.vote(rise, gate)
        if not excursion.votes:
            self._excursion = None
            baseline.blip = max(baseline.blip, excursion.peak)
            baseline.learn(baseline.loss + gate)  # stands for the high rows, or the noise could never grow
            baseline.learn(loss, grad_norm)
        elif not excursion.diverged:
            age = step - self._steps.first
            if excursion.becomes_divergence(rise, baseline, step=step, gap=gap, age=age):
                return self._event("divergence", step, self._steps.calm, loss)
            if excursion.becomes_spike(rise, baseline, age=age, steep=baseline.is_steep(grad_norm)):
                return self._event("spike", step, excursion.first_step, loss)
        return None

    def _non_finite(self, step: int, loss: float, *, patience: int) -> Event | None:
        outage = self._outage = self._outage or _Outage(step)
        if outage.reported or step - outage.first_step < patience:
            return None
        outage.reported = True
        onset = min(self._steps.calm, outage.first_step) if self.unsettled else outage.first_step
        return self._event("non_finite", step, onset, loss)

    def _event(self, kind: Kind, step: int, onset: int, loss: float) -> Event:
        return Event(kind, step, onset, loss, self._baseline.loss if self._baseline.rows else math.nan)
