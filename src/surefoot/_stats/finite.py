"""The check that every step gets. A sum is finite only if all its terms are, so sums are enough."""

import math
import numbers
import sys
from itertools import chain, starmap
from operator import attrgetter
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot._compat.attributes import loss_scale, tensor_versions
from surefoot._records import StepMetrics
from surefoot._state.components import TrainingComponents
from surefoot._state.optimizer import gradients_of, parameters_of, state_tensors
from surefoot._stats import update_risk
from surefoot._step import ACCUMULATING, Risk, StepState, StepStats
from surefoot._tensors.layouts import PLAIN_TYPES, floating_values
from surefoot._tensors.scan import DeferredScalar, add, deferred, square_sum
from surefoot._tensors.trees import leaves

Slots = dict[str, Any]
_dtype, _is_sparse = attrgetter("dtype"), attrgetter("is_sparse")

# Optimizer state that only updates have written is scanned this often, for damage in memory.
_FULL_SCAN_STEPS = 100
# A bad weight nearly always shows in the loss. For the others, each step scans a share of the weights.
_WEIGHTS_PER_STEP, _MAX_WEIGHT_SCAN_STEPS = 16, 8


class FiniteMonitor:
    """Measures the losses, gradients, weights and buffers of a step without a sync."""

    def __init__(self, components: TrainingComponents) -> None:
        self._components = components
        #: The versions of each optimizer's state after its last good update.
        self._verified: dict[ref[Optimizer], list[int]] = {}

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
            "overflow": deferred(getattr(optimizer, "found_inf", overflow)),
            "scale": deferred(loss_scale(scaler)) if scaler else 1.0,
        }
        return slots | self._measure_update(step.number, optimizer) if optimizer else slots

    def _measure_update(self, number: int, optimizer: Optimizer) -> Slots:
        components, parameters = self._components, parameters_of(optimizer)
        # A scaler judges each optimizer's overflows by themselves. Otherwise one bad gradient drops every update.
        is_own = components.scaler is not None or components.has_one_optimizer
        gradients = [] if components.zero else gradients_of(parameters if is_own else components.parameters())
        # State that something else has written may be finite and still senseless, such as a negative variance.
        verified = self._verified.get(ref(optimizer)) == _state_versions(optimizer)
        understood = verified and update_risk.is_understood(optimizer, is_hooked=not components.zero)
        half = torch.float16 in map(_dtype, parameters)
        weights: list[Tensor] = []
        if not verified or number % _FULL_SCAN_STEPS == 0:
            weights = components.masks.without([p for p in parameters if p.requires_grad]) + state_tensors(optimizer)
        elif understood:  # otherwise its results are scanned instead
            stride = min(math.ceil(len(parameters) / _WEIGHTS_PER_STEP), _MAX_WEIGHT_SCAN_STEPS) or 1
            share = [p for p in parameters[number % stride :: stride] if p.grad is not None]
            weights = components.masks.without(share)
            if any(map(_is_sparse, gradients)):
                weights = list(map(_rows_in_use, weights, share))
        rates = [group.get("lr") or 0.0 for group in optimizer.param_groups]
        if Tensor in map(type, rates):
            rates = list(map(deferred, rates))
        return {
            "gradient": square_sum(gradients),
            "weights": square_sum(weights),
            "lr": rates[0],
            "all_lrs": rates[0] if len(rates) == 1 else add(rates),
            "half": half,
            "unsafe_hparams": update_risk.has_unsafe_hparams(optimizer, half=half),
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

    def update_is_suspicious(self, optimizer: Optimizer) -> bool:
        """Return whether an update may have left a non-finite value on some rank. Syncs, with a collective."""
        self._verified.pop(ref(optimizer), None)
        trained = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        pairs = list(zip(self._components.masks.without(trained), trained, strict=True))
        pairs += [(v, p) for p in trained for v in optimizer.state.get(p, {}).values() if isinstance(v, Tensor)]
        is_sparse = any(map(_is_sparse, gradients_of(trained)))
        updated = list(starmap(_rows_in_use, pairs)) if is_sparse else [tensor for tensor, _ in pairs]
        return not math.isfinite(self._components.ranks.mean({"updated": square_sum(updated)})["updated"])

    def mark_state_verified(self, optimizer: Optimizer) -> None:
        self._verified[ref(optimizer)] = _state_versions(optimizer)


def as_scalar(name: str, value: Any) -> DeferredScalar:
    """Return a scalar's value, a tensor's mean, or the sum of those in a container. Does not sync."""
    if type(value) in PLAIN_TYPES and value.dim() == 0 and value.is_floating_point():
        return deferred(value)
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


def _state_versions(optimizer: Optimizer) -> list[int]:
    try:  # this runs twice in every step, and asking each value for its type would triple its cost
        return tensor_versions(list(chain.from_iterable(map(dict.values, optimizer.state.values()))))
    except (AttributeError, TypeError):
        return tensor_versions(state_tensors(optimizer))


def _rows_in_use(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Narrow to the rows of a sparse gradient, since a whole embedding table takes longer to read than a step."""
    gradient = parameter.grad
    if gradient is None or not gradient.is_sparse or tensor.is_sparse or tensor.shape != parameter.shape:
        return tensor
    return tensor.detach()[gradient.coalesce().indices()[0]]
