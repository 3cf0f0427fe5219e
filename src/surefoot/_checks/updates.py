"""Works out an optimizer's last update from its state, and whether that state fits the gradients."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import SGD, Adam, Adamax, AdamW, NAdam, Optimizer, RAdam

from surefoot._tensors.layouts import PLAIN_TYPES, local
from surefoot._tensors.scan import DeferredScalar, add, deferred, read

# Momentum is an average of gradients, so it cannot be far above the largest of them.
_LARGEST_MOMENTUM = 5.0
# The root mean square of Adam's step, in learning rates, is near 0.25. A steady gradient makes it 1.
_USUAL_ADAM_STEP, _LARGEST_ADAM_STEP = 0.25, 1.5


#: Parameters, each with what computes its update, so that only one is in memory at a time.
Updates = Iterator[tuple[Tensor, Callable[[], Tensor]]]


def last_updates(optimizer: Optimizer, lrs: list[float]) -> Updates:
    """Yield each parameter with its last update, which had the learning rates `lrs`, without weight decay.

    It yields nothing for an optimizer whose state does not tell, such as SGD without momentum. For Nesterov
    momentum and RAdam it is approximate.
    """
    if type(optimizer) not in (SGD, Adam, AdamW, Adamax, NAdam, RAdam):
        return
    for group, lr in zip(optimizer.param_groups, lrs, strict=False):
        for parameter in group["params"]:
            if "momentum_buffer" in (state := _state(optimizer, parameter)) or {"exp_avg", "step"} <= state.keys():
                yield parameter, partial(_update, state, group, lr)


def _state(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    state = optimizer.state.get(parameter)
    found = {key: local(value) for key, value in state.items()} if isinstance(state, dict) else {}
    return {key: value for key, value in found.items() if _is_readable(value)}


def _is_readable(value: Any) -> bool:
    return type(value) in PLAIN_TYPES and value.is_floating_point() and not value.is_sparse and value.numel() > 0


def _update(state: dict[str, Tensor], group: dict[str, Any], lr: float) -> Tensor:
    if "exp_avg" not in state or "step" not in state:
        return state["momentum_buffer"].float() * -lr
    step = deferred(state["step"].clamp(min=1))
    first, second = (1 - beta**step for beta in group["betas"])
    if "exp_inf" in state:
        return state["exp_avg"].float() / first / state["exp_inf"] * -lr
    squares = state.get("max_exp_avg_sq", state["exp_avg_sq"]).float()
    return state["exp_avg"].float() / first / ((squares / second).sqrt() + group["eps"]) * -lr


class Misfit(NamedTuple):
    """Optimizer state that this run's gradients cannot have produced."""

    #: The parameters whose state it is, the worst first.
    parameters: list[Tensor]
    #: How many times too large it makes the update.
    excess: float
    evidence: str


def misfit(optimizer: Optimizer, largest_grad_norm: float | None, *, is_new: bool = False) -> Misfit | None:
    """Check the state against itself, and against the largest gradient norm of the recent steps.

    State that `is_new` is also suspect for large steps, which older state makes only when the gradients grow.
    """
    members = [(p, group, _state(optimizer, p)) for group in optimizer.param_groups for p in group["params"]]
    if broken := [p for flag, p in _ranked(_has_nan, members) if flag]:
        return Misfit(broken, math.inf, "It holds NaN.")
    excess = _ranked(_adam_excess, members)
    if excess and excess[0][0] > 2:
        return Misfit(
            [p for factor, p in excess if factor > 2],
            excess[0][0] / _USUAL_ADAM_STEP,
            f"Adam's second moment is too small for its first: the step is {excess[0][0]:.3g} times the largest that "
            "Adam can make. That happens when the state is stored in 16 bits, or only a part of it is restored.",
        )
    means = _ranked(_mean_gradient, members)
    total = math.hypot(*(norm for norm, _ in means))
    if largest_grad_norm and total > _LARGEST_MOMENTUM * largest_grad_norm:
        return Misfit(
            [p for norm, p in means if norm > largest_grad_norm],
            total / largest_grad_norm,
            f"Its momentum stands for a gradient of norm {total:.3g}, but no recent gradient was above "
            f"{largest_grad_norm:.3g}. It comes from other weights, or from an earlier accident.",
        )
    matrices = [(p, group, state) for p, group, state in members if is_new and p.dim() > 1]
    steps = _ranked(_adam_step, matrices)
    if steps and steps[0][0] > _LARGEST_ADAM_STEP:
        return Misfit(
            [p for step, p in steps if step > _LARGEST_ADAM_STEP],
            steps[0][0] / _USUAL_ADAM_STEP,
            f"Adam's second moment is too small for these gradients: a typical step is {steps[0][0]:.2g} times the "
            "learning rate, where 0.25 is usual.",
        )
    return None


def _ranked(measure: Callable[..., DeferredScalar], members: list[Any]) -> list[tuple[float, Tensor]]:
    """Return each parameter with a measure of its state and group, the largest first. Syncs once."""
    values = read([measure(state, group) for _, group, state in members])
    return sorted(zip(values, (p for p, _, _ in members), strict=True), key=lambda pair: -pair[0])


def _has_nan(state: dict[str, Tensor], group: dict[str, Any]) -> DeferredScalar:
    return add([deferred(value.isnan().any()) for value in state.values()])


def _adam_step(state: dict[str, Tensor], group: dict[str, Any]) -> DeferredScalar:
    is_adam = {"exp_avg", "exp_avg_sq", "step"} <= state.keys() and "betas" in group
    return _update(state, group, 1.0).square().mean().sqrt() if is_adam else 0.0


def _adam_excess(state: dict[str, Tensor], group: dict[str, Any]) -> DeferredScalar:
    """Return the largest step over the bound that Cauchy-Schwarz puts on it, whatever the gradients were."""
    if not {"exp_avg", "exp_avg_sq"} <= state.keys() or state["exp_avg"].shape != state["exp_avg_sq"].shape:
        return 0.0
    first, second = (float(beta) for beta in (*group.get("betas", ()), 1, 1)[:2])
    if not first**2 < second < 1 or not isinstance(group.get("eps"), float):
        return 0.0
    bound = (1 - first) / math.sqrt((1 - second) * (1 - first**2 / second))
    steps = state["exp_avg"].float().abs() / (state["exp_avg_sq"].float().sqrt() + group["eps"])
    return steps.nan_to_num(0.0).max() / bound


def _mean_gradient(state: dict[str, Tensor], group: dict[str, Any]) -> DeferredScalar:
    """Return the norm of the steady gradient that would give this momentum."""
    if "exp_avg" in state:
        return state["exp_avg"].float().norm()
    if "momentum_buffer" in state and "square_avg" not in state:  # RMSprop's is not in the gradient's unit
        return state["momentum_buffer"].float().norm() * (1 - group.get("momentum", 0))
    return 0.0
