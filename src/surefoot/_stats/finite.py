"""The check that every step gets. A sum is finite only if all its terms are, so sums are enough."""

import math
import numbers
import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, starmap
from operator import attrgetter, methodcaller
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot._compat.attributes import loss_scale, tensor_versions
from surefoot._records import StepMetrics
from surefoot._state.components import TrainingComponents
from surefoot._state.optimizer import gradients_of, parameters_of, state_tensors, without_paged
from surefoot._stats import update_risk
from surefoot._step import ACCUMULATING, Risk, StepState, StepStats
from surefoot._tensors.layouts import PLAIN_TYPES, floating_values
from surefoot._tensors.scan import DeferredScalar, add, deferred, read, square_sum, stack
from surefoot._tensors.trees import leaves

Slots = dict[str, Any]
_dtype, _is_sparse, _requires_grad = map(attrgetter, ("dtype", "is_sparse", "requires_grad"))
_rate, _NUMBERS = methodcaller("get", "lr"), frozenset({int, float})

# Optimizer state that only updates have written is scanned this often, for damage in memory.
_FULL_SCAN_STEPS = 100
# A bad weight nearly always shows in the loss. For the others, the weights are scanned this often.
_WEIGHT_SCAN_STEPS = 8
# After so many updates that have each written the state equally often, the next is taken to.
_UPDATES_ALIKE = 16


@dataclass(slots=True)
class _Known:
    """What is known of one optimizer from earlier steps."""

    #: The sum of its state's versions after the last good update, and before it.
    versions: int | None = None
    versions_before: int = 0
    #: What an update adds to that sum, and in how many updates in a row it has been seen to.
    writes: int = 0
    alike: int = 0
    #: Whether some trained weights were fp16 at their last scan.
    has_half: bool = False


class FiniteMonitor:
    """Measures the losses, gradients, weights and buffers of a step without a sync."""

    def __init__(self, components: TrainingComponents) -> None:
        self._components = components
        self._known: dict[ref[Optimizer], _Known] = defaultdict(_Known)

    def measure(self, step: StepState, optimizer: Optimizer | None, overflow: bool) -> Slots:
        """Return the slots for the check before this optimizer's update or, given none, of the forward passes."""
        losses: list[DeferredScalar] = []
        observed: list[DeferredScalar] = []
        metrics: list[DeferredScalar] = []
        others = [self._components.buffers.suspicion()]
        for micro_batch in step.micro_batches:
            if micro_batch.loss is not None:
                losses.append(micro_batch.loss)
            others += [math.nan] if micro_batch.error else micro_batch.flags
            for name, value in micro_batch.observed:
                (observed if name == "loss" else metrics).append(value)
        unclipped, scaler = step.gradients, self._components.scaler
        slots = {
            "loss": losses[0] if len(losses) == 1 else add(losses),
            "losses": len(losses),
            "observed_loss": add(observed) if observed else 0.0,
            "observed_losses": len(observed),
            "metrics": add(metrics) if metrics else 0.0,
            "others": others[0] if len(others) == 1 else add(others),
            "unclipped": 0.0 if unclipped is None else unclipped,
            "has_unclipped": unclipped is not None,
            # A fused optimizer is stepped whatever its scaler found, and is told the result.
            "overflow": deferred(getattr(optimizer, "found_inf", overflow)) if scaler else overflow,
            "scale": deferred(loss_scale(scaler)) if scaler else 1.0,
        }
        return slots | self._measure_update(step, optimizer) if optimizer else slots

    def _measure_update(self, step: StepState, optimizer: Optimizer) -> Slots:
        components, known, number = self._components, self._known[ref(optimizer)], step.number
        # State that something else has written may be finite and still senseless, such as a negative variance.
        known.versions_before = _state_versions(optimizer)
        if not (verified := known.versions == known.versions_before):
            known.alike = -_FULL_SCAN_STEPS * (known.alike > _UPDATES_ALIKE)
        understood = verified and update_risk.is_understood(optimizer, is_hooked=not components.zero)
        if components.optimizer_set:  # its members write their state between two checks, and are assessed one by one
            verified, understood = False, True
        weights: list[Tensor] = []
        scans_all = not verified or number % _FULL_SCAN_STEPS == 0
        if scans_all or not understood or number % _WEIGHT_SCAN_STEPS == 0:
            parameters = list(filter(_requires_grad, parameters_of(optimizer)))
            known.has_half = torch.float16 in map(_dtype, parameters)
            if scans_all:
                weights = components.masks.without(parameters) + without_paged(state_tensors(optimizer))
            elif understood:  # otherwise its results are scanned instead
                used = [parameter for parameter in parameters if parameter.grad is not None]
                weights = components.masks.without(used)
                if any(map(_is_sparse, gradients_of(used))):
                    weights = list(map(_rows_in_use, weights, used))
        gradient, step.clipped_gradients = step.clipped_gradients, None
        if gradient is None or (isinstance(gradient, float) and not math.isfinite(gradient)):
            # A scaler judges each optimizer's overflows by themselves. Otherwise one bad gradient drops every update.
            judged = parameters_of(optimizer) if components.scaler else components.parameters()
            gradient = square_sum([] if components.zero else gradients_of(judged))
        rates = list(map(_rate, optimizer.param_groups))
        first, total, lrs = (rates[0], sum(rates), {}) if _NUMBERS.issuperset(map(type, rates)) else _unread(rates)
        return lrs | {
            "gradient": gradient,
            "weights": square_sum(weights) if weights else 0.0,
            "lr": first,
            "all_lrs": total,
            "half": known.has_half,
            "unsafe_hparams": update_risk.has_unsafe_hparams(optimizer, half=known.has_half),
            "unknown_optimizer": not understood,
        }

    def judge(self, step: StepState, optimizer: Optimizer | None, slots: Slots, *, final: bool) -> StepStats:
        """Read the slots, averaged over the ranks. `final` says that no update will come for these gradients."""
        scaler, scale, overflow = self._components.scaler, slots["scale"], bool(slots["overflow"])
        gradient, unclipped = slots.get("gradient", 0.0), slots["unclipped"]
        harm = slots["others"] + slots.get("weights", 0.0)
        values = slots["loss"] + slots["observed_loss"] + slots["metrics"]
        gradients_matter = not (overflow and scaler) if optimizer else final and scaler is None
        # A scaler has checked its scaled gradients itself, and their squares can overflow.
        still_scaled = getattr(optimizer, "grad_scale", None) is not None
        if gradients_matter:
            harm += 0.0 if still_scaled else unclipped if self._components.zero and not scaler else gradient
            values += 0.0 if scaler else unclipped
        if still_scaled:
            gradient = gradient / scale / scale if math.isfinite(gradient) else 0.0

        # The losses of backward passes are already divided by the number of micro-batches; observed ones are not.
        loss = slots["loss"] if slots["losses"] else None
        if slots["observed_losses"]:
            loss = slots["observed_loss"] / slots["observed_losses"]
        if optimizer is None:
            metrics, risk = StepMetrics(step.number, loss, None, None), Risk.NONE
        else:
            unclipped = math.inf if unclipped == sys.float_info.max else unclipped  # see `BackwardPass`
            known = slots["has_unclipped"] and scale and (math.isfinite(unclipped) or not scaler)
            norm = math.sqrt(unclipped) / scale if known else math.sqrt(gradient)
            metrics = StepMetrics(step.number, loss, norm, slots["lr"])
            risk = update_risk.assess(
                understood=not slots["unknown_optimizer"],
                unsafe_hparams=bool(slots["unsafe_hparams"]),
                half=bool(slots["half"]),
                lr=slots["all_lrs"],
                gradient=gradient,
                weights=slots["weights"],
            )
        # Under ZeRO the gradient is seen only before it is clipped.
        applied = metrics.grad_norm if self._components.zero else math.sqrt(gradient)
        suspicious, has_bad_value = not math.isfinite(harm), not math.isfinite(values)
        if optimizer and self._components.optimizer_set:
            optimizer = self._components.optimizer_set.stepping or optimizer
        checked, is_new = optimizer and ref(optimizer), step.phase is ACCUMULATING
        return StepStats(
            checked or None,
            metrics,
            applied,
            suspicious,
            has_bad_value,
            gradients_matter,
            overflow,
            scale,
            risk,
            is_new,
        )

    def assess_member(self, member: Optimizer) -> tuple[Risk, dict[int, float]]:
        """Return the risk of one update in an `OptimizerSet`, and its squared gradient norms by parameter id. Syncs."""
        trained = {id(p): (p.dtype, p.grad) for p in parameters_of(member) if p.grad is not None}
        rates = _unread(list(map(_rate, member.param_groups)))[1]
        lr, *squares = read([rates, *(square_sum([gradient]) for _, gradient in trained.values())])
        half = any(dtype is torch.float16 for dtype, _ in trained.values())
        risk = update_risk.assess(
            understood=update_risk.is_understood(member, is_hooked=True),
            unsafe_hparams=update_risk.has_unsafe_hparams(member, half=half),
            half=half,
            lr=lr,
            gradient=sum(squares),
            weights=0.0,  # the check of the whole step reads them
        )
        return risk, dict(zip(trained, squares, strict=True))

    def update_is_suspicious(self, optimizer: Optimizer) -> bool:
        """Return whether an update may have left a non-finite value on some rank. Syncs, with a collective."""
        self._known[ref(optimizer)].versions = None
        trained = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        pairs = list(zip(self._components.masks.without(trained), trained, strict=True))
        pairs += [(v, p) for p in trained for v in optimizer.state.get(p, {}).values() if isinstance(v, Tensor)]
        is_sparse = any(map(_is_sparse, gradients_of(trained)))
        updated = list(starmap(_rows_in_use, pairs)) if is_sparse else [tensor for tensor, _ in pairs]
        return not math.isfinite(
            self._components.ranks.mean({"updated": square_sum(without_paged(updated))})["updated"]
        )

    def mark_state_verified(self, optimizer: Optimizer) -> None:
        """If the update has written it less or more often than was taken, the next check only scans all of it."""
        known = self._known[ref(optimizer)]
        if known.alike <= _UPDATES_ALIKE:
            writes = _state_versions(optimizer) - known.versions_before
            known.writes, known.alike = writes, known.alike + 1 if writes == known.writes else min(known.alike, 0)
        known.versions = known.versions_before + known.writes


def as_scalar(name: str, value: Any) -> DeferredScalar:
    """Return a scalar's value, a tensor's mean, or the sum of those in a container. Does not sync."""
    if type(value) in PLAIN_TYPES and value.dim() == 0 and value.is_floating_point():
        return value.item() if value.is_cpu else deferred(value)
    return add([_mean(name, leaf) for _, leaf in leaves(value) if leaf is not None])


def _mean(name: str, leaf: Any) -> DeferredScalar:
    if isinstance(leaf, (np.ndarray, np.generic)):
        leaf = torch.from_numpy(np.array(leaf, order="C"))
    if isinstance(leaf, numbers.Real):
        return float(leaf)
    if not isinstance(leaf, Tensor):
        raise TypeError(f"{name} must be a tensor, an array or a number, not {type(leaf).__name__}")
    wide = [part if part.dtype is torch.float64 else part.float() for part in floating_values(leaf)]
    return add([deferred((part / part.numel()).sum()) for part in wide])  # dividing first avoids an overflow


def _unread(rates: list[Any]) -> tuple[DeferredScalar, DeferredScalar, Slots]:
    """Return the first learning rate and their sum, and where some are tensors, a slot with each group's."""
    devices = [rate.device for rate in rates if isinstance(rate, Tensor)]
    rates = [0.0 if rate is None else rate for rate in rates]
    if not devices:
        return rates[0], sum(rates), {}
    vector = stack(rates, next((device for device in devices if device.type != "cpu"), devices[0]))
    return vector[0], vector.sum(), {"lrs": vector}


def _state_versions(optimizer: Optimizer) -> int:
    try:  # this runs in every step, and asking each value for its type would triple its cost
        return sum(tensor_versions(list(chain.from_iterable(map(dict.values, optimizer.state.values())))))
    except (AttributeError, TypeError):
        return sum(tensor_versions(state_tensors(optimizer)))


def _rows_in_use(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Narrow to the rows of a sparse gradient, since a whole embedding table takes longer to read than a step."""
    gradient = parameter.grad
    if gradient is None or not gradient.is_sparse or tensor.is_sparse or tensor.shape != parameter.shape:
        return tensor
    return tensor.detach()[gradient.coalesce().indices()[0]]
