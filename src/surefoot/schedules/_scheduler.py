"""The adapter from schedules to torch's `LRScheduler`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from surefoot.schedules._by_name import ByName, as_curve
from surefoot.schedules._schedule import Curve, finite_value

Group = dict[str, Any]
Plan = Curve | float | Sequence[Curve | float | None]


class Scheduler(LRScheduler):
    """Sets the learning rate, and any other option of the parameter groups, from schedules.

    Each is one schedule for all groups, a list with an entry per group (None leaves that group alone), or a
    `ByName`. Values replace the optimizer's own; they are not factors. For Adam and its kin, `momentum` is
    the first beta. Call `step()` after each `optimizer.step()`.

    The `state_dict` holds numbers alone, so the schedules themselves come from your code when you resume.
    """

    def __init__(self, optimizer: Optimizer, lr: Plan | None = None, **options: Plan) -> None:
        self._plans = options if lr is None else {"lr": lr, **options}
        if not self._plans:
            raise ValueError("Scheduler needs a schedule, for lr or for another option such as momentum.")
        for option, plan in self._plans.items():
            _check_plan(option, plan, optimizer.param_groups)
        super().__init__(optimizer)

    def get_lr(self) -> list[float | torch.Tensor]:
        """Set every scheduled option for the current step, and return the learning rates."""
        groups = self.optimizer.param_groups
        # All values are computed first, so that a bad one leaves the optimizer as it was.
        changes = [
            (group, option, _value(option, curve, self.last_epoch))
            for option, plan in self._plans.items()
            for group, curve in zip(groups, _curves(option, plan, groups), strict=True)
            if curve is not None
        ]
        for group, option, value in changes:
            _assign(group, option, value)
        return [group["lr"] for group in groups]

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the schedules, in a form that loads with `weights_only=True`."""
        return {"last_epoch": self.last_epoch, "_step_count": self._step_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to a saved position, and give the optimizer the values that belong to it."""
        self.last_epoch, self._step_count = state_dict["last_epoch"], state_dict["_step_count"]
        self._last_lr = [lr.clone() if isinstance(lr, torch.Tensor) else lr for lr in self.get_lr()]

    def __repr__(self) -> str:
        return f"Scheduler({', '.join(f'{option}={plan!r}' for option, plan in self._plans.items())})"


def _check_plan(option: str, plan: Plan, groups: list[Group]) -> None:
    for group, curve in zip(groups, _curves(option, plan, groups), strict=True):
        if curve is not None and not _is_first_beta(group, option) and not _is_number(group, option):
            known = ", ".join(name for name in group if _is_number(group, name))
            raise ValueError(f"The optimizer has no numeric option {option!r}. It has: {known}.")
    if isinstance(plan, ByName):
        names = {name for group in groups for name in (group.get("name"), *group.get("param_names", ()))}
        if unknown := sorted(plan.values.keys() - names):
            raise ValueError(
                f"No parameter or group of the optimizer is named {unknown[0]!r}. "
                "Give the group a 'name', or build the optimizer from named_parameters()."
            )


def _curves(option: str, plan: Plan, groups: list[Group]) -> list[Curve | None]:
    if isinstance(plan, ByName):
        return [_look_up(plan, group) for group in groups]
    if not isinstance(plan, Sequence):
        return [as_curve(plan)] * len(groups)
    if len(plan) != len(groups):
        raise ValueError(f"{option} has {len(plan)} schedules for {len(groups)} parameter groups.")
    return [None if entry is None else as_curve(entry) for entry in plan]


def _look_up(plan: ByName, group: Group) -> Curve:
    of_group = plan.values.get(group.get("name", ""), plan.default)
    names = group.get("param_names", ())
    first, *others = [plan.values.get(name, of_group) for name in names] or [of_group]
    if any(other != first for other in others):
        raise ValueError(f"{', '.join(names)} share a parameter group, so they cannot have different values.")
    return as_curve(first)


def _value(option: str, curve: Curve, step: int) -> float:
    value = finite_value(curve, step, curve)
    if value < 0:
        raise ValueError(f"{option} cannot be negative, but {curve!r} gives {value} at step {step}.")
    return value


def _is_number(group: Group, option: str) -> bool:
    value = group.get(option)
    return isinstance(value, (int, float, torch.Tensor)) and not isinstance(value, bool)


def _is_first_beta(group: Group, option: str) -> bool:
    return option == "momentum" and "betas" in group


def _assign(group: Group, option: str, value: float) -> None:
    if _is_first_beta(group, option):
        first, *rest = group["betas"]
        group["betas"] = (_updated(first, value), *rest)
    else:
        group[option] = _updated(group[option], value)


def _updated(old: object, value: float) -> float | torch.Tensor:
    # A compiled or captured step holds on to the tensor, so it is filled and not replaced.
    return old.fill_(value) if isinstance(old, torch.Tensor) else value
