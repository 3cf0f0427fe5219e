"""Holds the learning rate down after a rollback, whatever sets it."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch.optim import Optimizer

from surefoot._state.components import TrainingComponents
from surefoot._state.optimizer import with_inner
from surefoot.schedules import Fixed, WarmUp

# What the learning rate is multiplied by when a run diverges again after a rollback.
_LOWERING = 0.5
# Progress stalls well below the learning rate at which the loss begins to rise.
_SHARE_OF_FAILED_LR = 1 / 3
# A learning rate this far above the usual one is taken as the cause, and halving would need many tries to undo it.
_JUMP = 3.0


@dataclass(frozen=True)
class LRLimits:
    """The fields are stored in checkpoints."""

    scale: float = 1.0
    #: The highest learning rate allowed in the first parameter group; the other groups keep their proportion to it.
    ceiling: float = math.inf
    #: Whether the ceiling lowers `scale` for good, so that a schedule which rose past it still decays afterwards.
    keeps_shape: bool = False

    def lowered(self, before: list[float], peak: float, *, is_cause: bool, suggested: float | None) -> "LRLimits":
        """Halve the learning rate, and cap it where that is not enough.

        `before` is its median and its maximum before the trouble first began, and `peak` its maximum since the onset.
        """
        halved = replace(self, scale=self.scale * _LOWERING, ceiling=self.ceiling * _LOWERING)
        if not before:
            return halved
        usual, highest = before
        if highest > _JUMP * usual or peak > _JUMP * highest:
            return replace(halved, ceiling=min(halved.ceiling, usual), keeps_shape=False)
        if is_cause and (suggested or self.ceiling == math.inf):  # a rising schedule would soon be back where it failed
            ceiling = min(halved.ceiling, _SHARE_OF_FAILED_LR * highest, suggested or math.inf)
            return replace(halved, ceiling=ceiling, keeps_shape=self.keeps_shape or self.ceiling == math.inf)
        return halved

    def __str__(self) -> str:
        cap = f", and at most {self.ceiling:.3g}" if self.ceiling < math.inf else ""
        return f"The learning rate is now {self.scale:.3g} times the scheduled one{cap}."


class LRBackoff:
    """Lowers the learning rate for the length of each `optimizer.step()` alone.

    Schedulers never see the lower one, so it is neither overwritten nor compounded by them.
    """

    def __init__(self, components: TrainingComponents, rewarm_steps: int) -> None:
        self._components = components
        self._warm_up = WarmUp(Fixed(1.0), steps=rewarm_steps)
        self.limits = LRLimits()
        #: False until the run has been rolled back, or has loaded a state.
        self.is_on = False
        #: Updates since the last rollback, while warming up.
        self._warming: int | None = None
        self._scheduled: list[tuple[dict[str, Any], Any]] = []
        #: The factor of the latest update.
        self.applied = 1.0

    @property
    def factor(self) -> float:
        """What the scheduled learning rate is multiplied by in the next update."""
        factor = self._capped_scale()
        return factor if self._warming is None else factor * self._warm_up(self._warming + 1)

    def _capped_scale(self) -> float:
        limits = self.limits
        if limits.ceiling < math.inf and (lr := float(self._components.optimizers[0].param_groups[0]["lr"] or 0)):
            return min(limits.scale, limits.ceiling / lr)
        return limits.scale

    def apply(self, optimizer: Optimizer) -> None:
        if self._scheduled:
            return
        self.applied = self.factor
        if self.applied != 1:
            groups = {id(group): group for member in with_inner(optimizer) for group in member.param_groups}
            self._scheduled = [(group, group["lr"]) for group in groups.values() if group.get("lr") is not None]
            for group, lr in self._scheduled:
                group["lr"] = lr * self.applied

    def release(self) -> None:
        while self._scheduled:
            group, lr = self._scheduled.pop()
            group["lr"] = lr

    def count_update(self) -> None:
        if self.limits.keeps_shape:
            self.limits = replace(self.limits, scale=self._capped_scale())
        if self._warming is not None:
            self._warming = self._warming + 1 if self._warming + 1 < self._warm_up.steps else None

    def warm_up_again(self) -> None:
        self._warming, self.is_on = 0, True

    def state_dict(self) -> dict[str, Any]:
        ceiling = self.limits.ceiling if self.limits.ceiling < math.inf else None
        return asdict(self.limits) | {"ceiling": ceiling, "warming": self._warming}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.limits = LRLimits(state["scale"], state["ceiling"] or math.inf, state["keeps_shape"])
        self._warming, self.is_on = state["warming"], True
