"""Finds parameters that have moved further between two samples than their optimizer can have moved them."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.optim import SGD

from surefoot._checks.history import History
from surefoot._stats.layers import Column, LayerSample
from surefoot._tensors.scan import read

# A parameter was changed from outside if it moved this many times as far as the optimizer has been moving it.
_FACTOR = 3.0
#: As a share of the size of the values.
_SMALLEST_JUMP, _ENORMOUS_JUMP = 0.1, 100.0
#: As a share of the size of the model's weight matrices, since a bias that starts at zero has no size of its own.
_NEGLIGIBLE = 1e-3
_INTERVALS_COMPARED, _INTERVALS_SEARCHED = 4, 4


class Jump(NamedTuple):
    #: The indices of the parameters, the most changed first.
    parameters: NDArray[np.intp]
    #: The step of the last sample before it.
    since: int
    is_enormous: bool
    evidence: str


def find_jump(history: History, step: int) -> Jump | None:
    """Look at the interval that ends at `step`. An enormous value can lie unused, so it is sought in older ones too."""
    samples = list(history.layers.samples)[-history.layers.samples_since_restart or len(history.layers.samples) :]
    for end in range(len(samples) - 1, max(len(samples) - 1 - _INTERVALS_SEARCHED, 1), -1):
        jump = _jump(history, samples[max(end - _INTERVALS_COMPARED, 1) : end], samples[end])
        if jump and (jump.is_enormous or samples[end].step == step):
            return jump
    return None


def _jump(history: History, earlier: list[LayerSample], now: LayerSample) -> Jump | None:
    before = earlier[-1]
    roots = np.sqrt([max(parameter.numel(), 1) for parameter in history.layers.parameters])
    matrices = before.size[history.is_matrix & np.isfinite(before.size)]
    ordinary = float(np.median(matrices)) if len(matrices) else 0.0
    smallest = np.maximum(_SMALLEST_JUMP * before.size, _NEGLIGIBLE * ordinary)
    with np.errstate(all="ignore"):
        # The norm also shows a few large values that the followed elements miss.
        change = np.maximum(now.change, np.abs(now.weight_norm - before.weight_norm) / roots)
        change = np.where(np.isfinite(before.weight_norm), np.nan_to_num(change, nan=np.inf, posinf=np.inf), 0)
        if not (change > smallest).any():
            return None
        usual = _explained(history, earlier, now, roots)
        excess = np.where(change > np.maximum(_FACTOR * usual, smallest), change / (usual + 1e-12), 0)
    if not excess.any():
        return None
    if (new := history.state_replaced) and new[0] >= before.step and np.count_nonzero(excess) > len(excess) / 2:
        return None  # the optimizer may have moved them, with state that it did not have before
    changed = np.lexsort((-excess, ~history.is_matrix, excess == 0))[: np.count_nonzero(excess)]
    first = changed[0]
    evidence = (
        f"The values of {history.layers.names[first]} moved by {change[first]:.3g}, and the optimizer moves them by "
        f"at most {usual[first]:.3g}; their norm went from {before.weight_norm[first]:.4g} to "
        f"{now.weight_norm[first]:.4g}."
    )
    is_enormous = change[first] > max(_ENORMOUS_JUMP * max(before.size[first], usual[first]), ordinary)
    return Jump(changed, before.step, is_enormous, evidence)


def _explained(history: History, earlier: list[LayerSample], now: LayerSample, roots: Column) -> Column:
    """Return the most that the optimizer may have moved each parameter's values in the interval that ends `now`."""
    before, trend = earlier[-1], history.trend
    # What it has done in earlier intervals, scaled up for higher learning rates and for larger gradients.
    usual = np.max([s.change * max(now.lr_sum / s.lr_sum if s.lr_sum else 1, 1) for s in earlier], axis=0)
    norms = [metrics.grad_norm or 0.0 for metrics in trend.recent if before.step <= metrics.step < now.step]
    growth = max(max(norms, default=0.0) / (trend.grad_norm or math.inf), 1)
    usual *= max(growth / 3, 1)
    # A parameter that was not being trained has no earlier movement to go by.
    usual = np.where(before.has_grad & (usual > 0), usual, np.maximum(usual, now.lr_sum * history.is_held()))
    if now.updates and isinstance(history.optimizer, SGD):
        usual = np.fmax(usual, now.lr_sum / now.updates * growth * before.grad_norm / roots)
    if now.updates and now is history.layers.samples[-1]:
        position = {id(parameter): index for index, parameter in enumerate(history.layers.parameters)}
        sizes = {
            position[id(p)]: update().square().mean().sqrt()
            for p, update in history.last_updates()
            if id(p) in position
        }
        for index, size in zip(sizes, read(list(sizes.values())), strict=True):
            usual[index] = max(usual[index], size)
    return usual
