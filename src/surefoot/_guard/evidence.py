"""The quick look that every step gets: one read of each tensor, one sync, one collective."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from surefoot._guard import risk
from surefoot._guard.early_scan import EarlyScan
from surefoot._guard.run import Run
from surefoot._guard.window import Window
from surefoot._records import Reading
from surefoot._tensors.marks import loss_scale, write_counts
from surefoot._tensors.scan import Total, add, as_total, square_sum

# Optimizer state that only updates have touched is scanned this often, for damage in memory.
_FULL_SCAN_STEPS = 100


class Evidence(NamedTuple):
    """What all ranks agree on before an update."""

    #: Whether something may be wrong. Large finite values look the same, so an exact look follows.
    suspicious: bool
    gradients_matter: bool
    #: Whether a GradScaler is about to drop this update, and its scale.
    overflow: bool
    scale: float
    risk: risk.Risk
    reading: Reading


class Inspector:
    """Scans a run's tensors."""

    def __init__(self, run: Run, early_scan: EarlyScan) -> None:
        self._run, self._early_scan = run, early_scan
        #: Each optimizer's write counts after its last good update.
        self._vouched_for: dict[Optimizer, list[int]] = {}

    def before_update(self, window: Window, step: int, optimizer: Optimizer | None, overflow: bool) -> Evidence:
        """Look at a window before an optimizer steps or, given none, at its losses and buffers alone."""
        run = self._run
        losses, watched = _observed(window)
        watched.append(run.buffers.suspicion())
        unclipped = window.gradients()
        gradient: Total = 0.0
        weights: Total = 0.0
        rates: list[Total] = [0.0]
        understood = half = wild = False
        if optimizer is not None:
            stepping = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            state = state_tensors(optimizer)
            # State that something else has written may be finite and still senseless, such as a negative variance.
            vouched = self._vouched_for.get(optimizer) == write_counts(state)
            understood, half = vouched and risk.is_understood(optimizer), risk.any_half(stepping)
            wild = risk.has_wild_settings(optimizer, half=half)
            gradients = [p.grad for p in stepping] if run.scaler or len(run.optimizers) == 1 else run.gradients()
            gradient = square_sum(gradients)
            if not vouched or step % _FULL_SCAN_STEPS == 0:
                weights = square_sum([p for p in parameters_of(optimizer) if p.requires_grad] + state)
            elif understood:  # otherwise its results are scanned instead
                weights = square_sum([_rows_in_use(p, p) if p.grad.is_sparse else p for p in stepping])
            rates = [_total(group.get("lr") or 0.0) for group in optimizer.param_groups]
        # A fused optimizer is stepped whatever its scaler found, and is told the result.
        found_inf = _total(getattr(optimizer, "found_inf", overflow))
        scale = loss_scale(run.scaler) if run.scaler else 1.0

        totals = [add(losses), len(losses), add(watched), add(unclipped), gradient, weights]
        totals += [rates[0], add(rates), found_inf, scale, wild, half, not understood, bool(unclipped)]
        means = run.ranks.mean(totals)
        loss, count, other, own, gradient, weights, rate, all_rates, found_inf, scale, *flags = means
        wild, half, unknown, saw_backward = map(bool, flags)

        if optimizer is not None and math.isfinite(gradient):
            self._early_scan.note_update(window, gradients, gradient, own if saw_backward else gradient)
        if getattr(optimizer, "grad_scale", None) is not None:
            gradient /= scale * scale
        # Without an update, gradients count once the data has run out, unless a scaler has yet to judge them.
        left_over = window.over and not window.reached and run.scaler is None
        gradients_matter = (optimizer is not None and not found_inf) or left_over
        suspicious = not math.isfinite(loss + other + weights + (gradient + own if gradients_matter else 0))
        norm = math.sqrt(own) / scale if saw_backward and scale else math.sqrt(gradient)
        reading = Reading(step, loss / count if count else None, *((norm, rate) if optimizer else (None, None)))
        verdict = risk.assess(
            understood=not unknown, wild=wild, half=half, rate=all_rates, gradient=gradient, weights=weights
        )
        return Evidence(suspicious, gradients_matter, bool(found_inf), scale, verdict, reading)

    def judged_parameters(self, optimizer: Optimizer | None) -> list[Tensor]:
        """Return the parameters whose gradients must be finite before this optimizer steps.

        That is all of them, except with a scaler, which judges each optimizer's overflows by themselves.
        """
        return parameters_of(optimizer) if optimizer and self._run.scaler else self._run.parameters()

    def vouch_for(self, optimizer: Optimizer) -> None:
        """Note that an update has left the optimizer's state finite."""
        self._vouched_for[optimizer] = write_counts(state_tensors(optimizer))

    def after_update(self, optimizer: Optimizer) -> bool:
        """Return whether the update may have done damage on some rank."""
        self._vouched_for.pop(optimizer, None)
        stepped = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        (total,) = self._run.ranks.mean([square_sum(_updated_tensors(optimizer, stepped))])
        return not math.isfinite(total)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_tensors(optimizer: Optimizer) -> list[Tensor]:
    states = optimizer.state.values()
    return [v for state in states if isinstance(state, dict) for v in state.values() if isinstance(v, Tensor)]


def _updated_tensors(optimizer: Optimizer, parameters: list[Tensor]) -> list[Tensor]:
    return [
        _rows_in_use(tensor, parameter)
        for parameter in parameters
        for tensor in (parameter, *optimizer.state.get(parameter, {}).values())
        if isinstance(tensor, Tensor)
    ]


def _rows_in_use(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Narrow to the rows of a sparse gradient, since a whole embedding table takes longer to read than a step."""
    gradient = parameter.grad
    if gradient is None or not gradient.is_sparse or tensor.is_sparse or tensor.shape != parameter.shape:
        return tensor
    return tensor.detach()[gradient.coalesce().indices()[0]]


def _observed(window: Window) -> tuple[list[Total], list[Total]]:
    """Split a window's values into its losses and the others."""
    losses: list[Total] = []
    implied: list[Total] = []
    others: list[Total] = []
    for item in window.items:
        implied += item.implied_losses
        for name, value in item.values:
            (losses if name == "loss" else others).append(value)
    return (losses, others + implied) if losses else (implied, others)


def _total(value: Tensor | float) -> Total:
    return as_total(value) if isinstance(value, Tensor) else value
