"""Judges each rise of the loss by how high it goes and how long it stays."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from surefoot._detect.baseline import Baseline
from surefoot._detect.event import Event

P = dict(gn=2.0, gs=0.04, gp=0.1, votes=8, cap=4.0, amin=12, amax=40, aage=20, gap=50, ss=0.12, sn=6.0, sp=0.4, lone=2.0, spk=30, stake=0.5)


@dataclass(slots=True)
class _Excursion:
    onset: int
    votes: int = 0
    damage: float = 0.0
    peak: float = 0.0
    tall: int = 0
    verdict: str = ""


class Detector:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._baseline = Baseline()
        self._excursion: _Excursion | None = None
        self._step = self._calm = 0
        self._dead = False

    @property
    def unsettled(self) -> bool:
        e = self._excursion
        return e is not None and (e.votes >= 3 or bool(e.verdict))

    def update(self, step: int, loss: float, grad_norm: float | None = None) -> Event | None:
        b = self._baseline
        if not math.isfinite(loss):
            dead, self._dead = self._dead, True
            return None if dead else Event("non_finite", step, step, loss, b.loss)
        self._dead = False
        gap, self._step = step - self._step, step
        norm = grad_norm if grad_norm and grad_norm < math.inf else 0.0
        if not b.rows:
            b.open(loss)
            self._calm = step
            return None
        rise = loss - b.loss
        size, spare = b.yardsticks()
        gate = max(P["gn"] * b.noise, P["gs"] * size, P["gp"] * spare)
        e = self._excursion
        steep = norm > 5 * b.grad_norm > 0
        if e is None:
            if rise <= gate:
                if rise <= b.noise / 2 and not steep:
                    self._calm = step
                b.learn(loss, norm)
                return None
            e = self._excursion = _Excursion(step)
        if e.verdict == "divergence":
            gate /= 2
        e.votes = min(e.votes + 1, 2 * P["votes"]) if rise > gate else e.votes - 1
        if not e.votes:
            self._excursion = None
            b.blip = max(b.blip, e.peak)
            b.learn(b.loss + gate, 0.0)
            b.learn(loss, norm)
            return None
        if e.verdict == "divergence":
            return None
        stake = max(size, P["stake"] * (b.start - b.loss), 4 * b.noise)
        e.damage += max(min(rise / stake, P["cap"]), 0) * min(max(gap, 1), P["gap"])
        if e.votes >= P["votes"] and e.damage >= min(max(b.rows / P["aage"], P["amin"]), P["amax"]):
            e.verdict = "divergence"
            return Event("divergence", step, self._calm, loss, b.loss)
        bar = max(P["ss"] * size, P["sn"] * b.noise, P["sp"] * spare, b.blip)
        lone = max(P["ss"] * size, P["lone"] * max(P["sn"] * b.noise, P["sp"] * spare, b.blip))
        e.peak = max(e.peak, min(rise, lone))
        e.tall += rise > bar
        if not e.verdict and b.rows >= P["spk"] and (rise > lone or e.tall >= 3):
            e.verdict = "spike"
            return Event("spike", step, e.onset, loss, b.loss)
        return None

    def state_dict(self) -> dict[str, Any]:
        e = self._excursion
        return {"baseline": asdict(self._baseline), "excursion": asdict(e) if e else {}, "clock": [self._step, self._calm, self._dead]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._baseline = Baseline(**state["baseline"])
        self._baseline.opening = list(self._baseline.opening)
        self._excursion = _Excursion(**state["excursion"]) if state["excursion"] else None
        self._step, self._calm, self._dead = state["clock"]
