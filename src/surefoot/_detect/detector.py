"""Follows a loss curve and reports its events."""

import math
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any

from surefoot._detect.baseline import Baseline
from surefoot._detect.event import Event, Kind
from surefoot._detect.huge_start import HugeStart
from surefoot._detect.loss_rise import LossRise

_STATE_VERSION = 1
_STORED_KEYS = {"max_benign_rise": "blip", "spike_rows": "tall_rows"}
_FIELDS = {key: name for name, key in _STORED_KEYS.items()}
_LARGEST_LOSS = 1e300  # beyond this the estimates would overflow, so it counts as infinite
_SETTLING_STEPS, _SETTLING_LEEWAY = 30, 5  # a few similar rows can make a noisy run look quiet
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
        self.baseline = Baseline()
        self._steps = _Steps()
        self._rise: LossRise | None = None
        self._outage: _Outage | None = None
        self._huge_start: HugeStart | None = None

    def accept_rise(self, loss: float) -> None:
        """End the present rise, and take `loss` as normal. The progress since the start is still known."""
        baseline, self._rise = self.baseline, None
        baseline.loss = baseline.level = baseline.latest = loss
        self._steps.calm = self._steps.latest

    @property
    def unsettled(self) -> bool:
        """Whether the loss is in a rise that may yet be a divergence, or has been judged one."""
        return self._rise is not None and self._rise.is_serious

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
            "baseline": _renamed(asdict(self.baseline), _STORED_KEYS),
            "steps": asdict(self._steps),
            "excursion": _renamed(asdict(self._rise), _STORED_KEYS) if self._rise else {},
            "outage": asdict(self._outage) if self._outage else {},
        } | ({"huge_start": asdict(self._huge_start)} if self._huge_start else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on exactly as the detector that gave this state would have."""
        if (version := state.get("version")) != _STATE_VERSION:
            raise ValueError(f"The detector's state has version {version!r}; this one reads {_STATE_VERSION}.")
        self.baseline = Baseline(**_renamed(deepcopy(state["baseline"]), _FIELDS))
        self._steps = _Steps(**state["steps"])
        self._rise = LossRise(**_renamed(state["excursion"], _FIELDS)) if state["excursion"] else None
        self._outage = _Outage(**state["outage"]) if state["outage"] else None
        self._huge_start = HugeStart(**state["huge_start"]) if "huge_start" in state else None

    def _finite(self, step: int, loss: float, grad_norm: float) -> Event | None:
        if start := self._huge_start:
            if start.is_left_behind(loss):
                self.reset()  # the rows that showed it were chosen for being low, so later ones start the baseline
            elif start.is_ordinary:
                self._huge_start = None
        baseline, steps = self.baseline, self._steps
        gap, steps.latest = step - steps.latest, step
        if not baseline.rows:
            if not baseline.opening:
                steps.first = steps.calm = step
            baseline.open(loss)
            self._huge_start = HugeStart.of(baseline.opening) if baseline.rows else None
            return None
        rise = loss - baseline.loss
        if self._rise is None:
            leeway = _SETTLING_LEEWAY if step - steps.first < _SETTLING_STEPS else 1
            # The threshold is never below the noise, so most rows need not wait for it to be worked out.
            if rise <= baseline.noise or rise <= leeway * baseline.high_threshold():
                if rise <= baseline.noise / 2 and not baseline.is_large_gradient(grad_norm):
                    steps.calm = step
                baseline.learn(loss, grad_norm)
                return None
            self._rise = LossRise(step)
        return self._judge(self._rise, step, loss, grad_norm, gap)

    def _judge(self, loss_rise: LossRise, step: int, loss: float, grad_norm: float, gap: int) -> Event | None:
        """Weigh a row of a rise against the baseline, which stands still until the rise ends."""
        baseline = self.baseline
        rise, threshold = loss - baseline.loss, baseline.high_threshold()
        loss_rise.vote(rise, threshold)
        if not loss_rise.votes:
            self._rise = None
            baseline.max_benign_rise = max(baseline.max_benign_rise, loss_rise.peak)
            baseline.learn(baseline.loss + threshold)  # stands for the high rows, or the noise could never grow
            baseline.learn(loss, grad_norm)
        elif not loss_rise.diverged:
            age = step - self._steps.first
            if loss_rise.becomes_divergence(rise, baseline, step=step, gap=gap, age=age):
                return self._event("divergence", step, self._steps.calm, loss)
            if loss_rise.becomes_spike(rise, baseline, age=age, large_gradient=baseline.is_large_gradient(grad_norm)):
                return self._event("spike", step, loss_rise.first_step, loss)
        return None

    def _non_finite(self, step: int, loss: float, *, patience: int) -> Event | None:
        outage = self._outage = self._outage or _Outage(step)
        if outage.reported or step - outage.first_step < patience:
            return None
        outage.reported = True
        onset = min(self._steps.calm, outage.first_step) if self.unsettled else outage.first_step
        return self._event("non_finite", step, onset, loss)

    def _event(self, kind: Kind, step: int, onset: int, loss: float) -> Event:
        return Event(kind, step, onset, loss, self.baseline.loss if self.baseline.rows else math.nan)


def _renamed(values: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in values.items()}
