"""Holds the learning rate down after a rollback, whatever sets it."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from torch.optim import Optimizer

from surefoot._records import Reading
from surefoot.schedules import Fixed, WarmUp

_LOWERING = 0.5
# A rate this far above the usual one is taken as the cause, and halving would need many tries to undo it.
_JUMP = 3.0


@dataclass
class _Limits:
    """The fields are stored in checkpoints."""

    scale: float = 1.0
    #: The highest rate allowed in the first parameter group; the other groups keep their proportion to it.
    ceiling: float = math.inf
    #: Whether the ceiling lowers `scale` for good, so that a schedule which rose past it still decays afterwards.
    keeps_shape: bool = False
    #: Updates since the last rollback, while warming up.
    warming: int | None = None


class RateLimiter:
    """Lowers the rate for the length of each `optimizer.step()` alone.

    Schedulers never see the lower rate, so it is neither overwritten nor compounded by them.
    """

    def __init__(self, first: Optimizer, rewarm_steps: int) -> None:
        self._first = first
        self._warm_up = WarmUp(Fixed(1.0), steps=rewarm_steps)
        self._limits = _Limits()
        self._scheduled: list[tuple[dict[str, Any], Any]] = []

    @property
    def factor(self) -> float:
        """What the scheduled rate is multiplied by in the next update."""
        warming, factor = self._limits.warming, self._capped_scale()
        return factor if warming is None else factor * self._warm_up(warming + 1)

    def _capped_scale(self) -> float:
        limits = self._limits
        if limits.ceiling < math.inf and (rate := float(self._first.param_groups[0]["lr"])):
            return min(limits.scale, limits.ceiling / rate)
        return limits.scale

    def apply(self, optimizer: Optimizer) -> None:
        if not self._scheduled and (factor := self.factor) != 1:
            self._scheduled = [(g, g["lr"]) for g in optimizer.param_groups if g.get("lr") is not None]
            for group, rate in self._scheduled:
                group["lr"] = rate * factor

    def release(self) -> None:
        while self._scheduled:
            group, rate = self._scheduled.pop()
            group["lr"] = rate

    def count_update(self) -> None:
        if self._limits.keeps_shape:
            self._limits.scale = self._capped_scale()
        if (warming := self._limits.warming) is not None:
            self._limits.warming = warming + 1 if warming + 1 < self._warm_up.steps else None

    def warm_up_again(self) -> None:
        self._limits.warming = 0

    def lower(self, before: list[float], peak: float, *, blame_rate: bool) -> str:
        """Halve the rate, cap it where that is not enough, and return what was done.

        `before` is the `median_and_highest` rate before the trouble first struck, and `peak` the highest since it
        returned.
        """
        limits = self._limits
        limits.scale *= _LOWERING
        limits.ceiling *= _LOWERING
        if before:
            usual, highest = before
            if highest > _JUMP * usual or peak > _JUMP * highest:
                limits.ceiling, limits.keeps_shape = min(limits.ceiling, usual), False
            elif blame_rate and limits.ceiling == math.inf:  # a rising schedule would soon be back where it failed
                limits.ceiling, limits.keeps_shape = _LOWERING * highest, True
        cap = f", and at most {limits.ceiling:.3g}" if limits.ceiling < math.inf else ""
        return f"The learning rate is now {limits.scale:g} times the scheduled one{cap}."

    def state_dict(self) -> dict[str, Any]:
        state = asdict(self._limits)
        return state | {"ceiling": state["ceiling"] if state["ceiling"] < math.inf else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._limits = _Limits(state["scale"], state["ceiling"] or math.inf, state["keeps_shape"], state["warming"])


def median_and_highest(readings: Iterable[Reading]) -> list[float]:
    """Return those two of the readings' rates, or nothing if they have none."""
    rates = [reading.lr for reading in readings if reading.lr]
    return [statistics.median(rates), max(rates)] if rates else []
