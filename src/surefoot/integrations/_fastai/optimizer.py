"""A fastai optimizer, as the guard sees it."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from surefoot.integrations._faces import OptimizerFace


class FastaiOptimizer(OptimizerFace):
    """fastai replaces an optimizer's settings and state at will, so `follow` is called before they are needed."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        self._update: Callable[[], object] | None = None
        self.follow(optimizer)

    def follow(self, optimizer: Any) -> None:
        self.followed, self.state = optimizer, optimizer.state
        self._rates = [float(hypers["lr"]) for hypers in optimizer.hypers]
        self.param_groups = [
            {"params": list(parameters), "lr": rate, "eps": hypers.get("eps")}
            for parameters, rate, hypers in zip(optimizer.param_lists, self._rates, optimizer.hypers, strict=True)
        ]

    def run(self, update: Callable[[], object]) -> None:
        """Have the guard check the gradients, and call `update` if it allows that."""
        self._update = _OfTheRun(update)
        try:
            self.step()
        finally:
            self._update = None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = zip(self.followed.hypers, self.param_groups, self._rates, strict=True)
        lowered = [(hypers, hypers["lr"], group["lr"]) for hypers, group, rate in groups if group["lr"] != rate]
        try:
            for hypers, _, rate in lowered:  # by the guard, after a rollback
                hypers["lr"] = rate
            (self._update or self.followed.step)()
        finally:
            for hypers, rate, _ in lowered:
                hypers["lr"] = rate


class _OfTheRun:
    """The guard tries updates on a copy of the face, which must step its own copy of the optimizer."""

    def __init__(self, update: Callable[[], object]) -> None:
        self._update = update

    def __call__(self) -> None:
        self._update()

    def __deepcopy__(self, memo: object) -> None:
        return None


class SlowWeights:
    """What `Lookahead`, and so `ranger`, keeps outside its `state`. A rollback restores it."""

    def __init__(self, learner: Any) -> None:
        self._learner = learner

    def state_dict(self) -> dict[str, Any]:
        optimizer = self._learner.opt
        return {"count": optimizer.count, "weights": [list(group) for group in optimizer.slow_weights or ()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizer = self._learner.opt
        groups = zip(deepcopy(state["weights"]), optimizer.param_lists, strict=False)
        weights = [[slow.to(fast.device) for slow, fast in zip(*group, strict=True)] for group in groups]
        optimizer.count, optimizer.slow_weights = state["count"], weights or None
