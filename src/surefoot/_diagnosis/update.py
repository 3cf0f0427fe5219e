"""Tries an optimizer's update on copies, and explains one that does harm."""

import copy
import logging
import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, compress, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from surefoot._diagnosis.hint_rules import magnitude
from surefoot._diagnosis.hints import dtype_limit, harm_clause, number
from surefoot._failures import failures
from surefoot._patching import own_calls
from surefoot._records import Diagnosis, Hint, TensorSummary
from surefoot._records.diagnosis import Cause
from surefoot._replay.draws import drawing_from
from surefoot._state.optimizer import state_tensors, updated_parameters
from surefoot._state.rng import RNGState
from surefoot._tensors.layouts import dtype_name, local
from surefoot._tensors.scan import DeferredScalar, all_tensors_finite, finite_check_sum, is_finite, read
from surefoot._tensors.summaries import summarize

logger = logging.getLogger("surefoot")

# Of the parameters. Each is copied with its gradient and its state.
_COPIED_SHARE = 1 / 32


def _members(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Tensor]]:
    return ((group, parameter) for group in optimizer.param_groups for parameter in group["params"])


def _state(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    return {key: value for key, value in optimizer.state.get(parameter, {}).items() if isinstance(value, Tensor)}


def _copy_optimizer(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """Return an optimizer like the given one, without its hooks, on copies of this rank's values."""
    clone = memo[id(optimizer)] = object.__new__(type(optimizer))
    for _, parameter in _members(optimizer):
        if nn.parameter.is_lazy(parameter):
            memo[id(parameter)] = nn.Parameter(torch.empty(0))
        elif id(parameter) not in memo:
            copied = memo[id(parameter)] = nn.Parameter(local(parameter).detach().clone())
            copied.grad = None if parameter.grad is None else local(parameter.grad).detach().clone()
            memo.update({id(value): local(value).clone() for value in _state(optimizer, parameter).values()})
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer):  # a wrapper's inner optimizer
            vars(clone)[name] = memo.get(id(value)) or _copy_optimizer(value, memo)
        elif name.endswith("_hooks"):
            vars(clone)[name] = OrderedDict()
        elif isinstance(value, nn.Module):
            vars(clone)[name] = value
        # A scheduler's wrapper would step the original, and a GradScaler's values are for scaled gradients.
        elif name not in ("step", "grad_scale", "found_inf"):
            vars(clone)[name] = copy.deepcopy(value, memo)
    return clone


def try_update(parameters: dict[str, Tensor], optimizers: Sequence[Optimizer]) -> Diagnosis | None:
    """Return the diagnosis of the first optimizer whose update would harm a parameter or its own state."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    for optimizer in optimizers:
        gradients = [parameter.grad for _, parameter in _members(optimizer) if parameter.grad is not None]
        # Non-finite gradients that the trace did not report are another rank's, and an update needs a gradient.
        if gradients and all_tensors_finite(gradients):
            parts = list(_parts(optimizer))
            suspects = compress(parts, map(math.isnan, read([_check_sum(_updated(part)) for part in parts])))
            harms = (_first_harm(part, names) for part in suspects)
            if harm := next(filter(None, harms), None):
                return harm
    return None


def _first_harm(optimizer: Optimizer, names: dict[int, str]) -> Diagnosis | None:
    if (clone := _updated(optimizer)) is None:
        return None
    for (group, parameter), (_, updated) in zip(_members(optimizer), _members(clone), strict=True):
        after = {**_state(clone, updated), "": updated}
        if not is_finite(parameter) and torch.equal(*(local(p).isfinite() for p in (parameter, updated))):
            after[""] = updated.detach().nan_to_num(math.nan, neginf=0)  # a mask that stays one
        if not all_tensors_finite(after.values()):
            return _describe(optimizer, group, parameter, names.get(id(parameter)), after)
    return None


def _parts(optimizer: Optimizer) -> Iterator[Optimizer]:
    """Yield optimizers that share a few parameters each, if it updates each by itself, so that the copies are small."""
    if not type(optimizer).__module__.startswith("torch.optim.") or isinstance(optimizer, LBFGS):
        yield optimizer
        return
    limit = _COPIED_SHARE * sum(p.numel() for _, p in _members(optimizer) if not nn.parameter.is_lazy(p))
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        ends = accumulate(parameter.numel() for parameter in parameters)
        for _, pairs in groupby(zip(ends, parameters, strict=True), lambda pair: pair[0] // max(limit, 1)):
            part, chosen = object.__new__(type(optimizer)), [parameter for _, parameter in pairs]
            state = defaultdict(dict, {p: optimizer.state[p] for p in chosen if p in optimizer.state})
            vars(part).update(vars(optimizer), param_groups=[group | {"params": chosen}], state=state)
            yield part


def _check_sum(optimizer: Optimizer | None) -> DeferredScalar:
    """Return NaN if a parameter or some state is not finite, and otherwise 0."""
    return finite_check_sum([*updated_parameters([optimizer]), *state_tensors(optimizer)]) if optimizer else 0.0


def update_stays_finite(optimizer: Optimizer) -> bool:
    """Return whether an update on copies, from the gradients as they are, leaves parameters and state finite."""
    with suppress(torch.OutOfMemoryError):
        return not any(read([_check_sum(clone) if clone else math.nan for clone in map(_updated, _parts(optimizer))]))
    return False


def _updated(optimizer: Optimizer) -> Optimizer | None:
    try:
        with own_calls, drawing_from(RNGState.capture()):
            clone = _copy_optimizer(optimizer, {})
            clone.step()
    except torch.OutOfMemoryError:
        raise
    except failures() as error:
        logger.info("The update of %s cannot be tried on copies: %r", type(optimizer).__name__, error)
        return None
    return clone


def _describe(
    optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, name: str | None, after: dict[str, Tensor]
) -> Diagnosis:
    label = name or "a parameter"
    titles = {key: f"the optimizer's {key} for {label}" if key else f"the updated {label}" for key in after}
    harmed = {key: summarize(titles[key], tensor) for key, tensor in after.items() if not is_finite(tensor)}
    gradient = summarize(f"the gradient of {label}", torch.empty(0) if parameter.grad is None else parameter.grad)
    stale = [key for key, tensor in _state(optimizer, parameter).items() if not is_finite(tensor)]
    hint, cause = _explain(group, parameter.dtype, gradient, harmed, stale)
    worst = harmed.get("") or next(iter(harmed.values()))
    kind = type(optimizer).__name__
    diagnosis = Diagnosis(phase="optimizer", op=f"{kind}.step", tensor=name, hint=hint, cause=cause)
    return replace(
        diagnosis,
        module=name.rpartition(".")[0] if name and not name.startswith("optimizer.params.") else None,
        harm=harm_clause(worst),
        reproduced=True,
        tensors=(summarize(label, parameter), gradient, *harmed.values()),
    )


def _explain(
    group: dict[str, Any],
    dtype: torch.dtype,
    gradient: TensorSummary,
    harmed: dict[str, TensorSummary],
    stale: list[str],
) -> tuple[Hint, Cause | None]:
    largest, eps, rate = magnitude(gradient), group.get("eps"), float(group.get("lr") or 0)
    if stale:
        seen = f"The optimizer's {stale[0]} was not finite before this step."
        fix = "load an earlier state, or reset this parameter's state."
        return Hint(seen, "An earlier step or a checkpoint corrupted it.", fix), "model"
    if not math.isfinite(rate):
        seen = f"The learning rate is {number(rate)}."
        return Hint(seen, fix="check the learning rate schedule for a division by zero."), "model"
    if key := next((key for key in harmed if key), None):
        seen = f"The gradient is finite, but at up to {number(largest)} it makes {key} overflow {dtype_limit(dtype)}."
        return Hint(seen, fix="clip the gradients, and scale the inputs that make them so large."), None
    if isinstance(eps, (int, float)) and torch.tensor(eps, dtype=dtype) == 0:
        problem, fix = "eps is 0", "set eps above zero."
        if eps:
            problem = f"eps={eps:g} underflowed to 0 in {dtype_name(dtype)}"
            fix = "keep the weights in float32 and use torch.autocast, or use bfloat16, or set eps to 1e-4."
        seen = (
            f"{problem}, so the update divided by zero wherever the squared gradient is 0 too: in "
            f"{harmed[''].bad:,} of {math.prod(harmed[''].shape):,} values."
        )
        return Hint(seen, fix=fix), "model"
    facts = f"The update had a learning rate of {number(rate)} and a finite gradient of up to {number(largest)}"
    if rate * largest > torch.finfo(dtype).max / 2:
        seen = f"{facts}, and overflowed {dtype_limit(dtype)}."
        return Hint(seen, fix="lower the learning rate, or clip the gradients."), None
    return Hint(f"{facts}."), None
