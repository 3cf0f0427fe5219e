"""Judges an update before it runs: sure to stay finite, to be checked afterwards, or worth a copy first."""

import math

from torch.optim import SGD, Adam, AdamW, Optimizer

from surefoot._compat.attributes import step_hook_count
from surefoot._step import Risk

# With norms and settings inside these bounds, no term of SGD or Adam comes near float32's largest value.
_LARGEST_NORM = 1e12
_LARGEST_SETTING = 1e3
_SMALLEST_EPS = 1e-15
# float16 overflows on the square of 256, and rounds anything below half its smallest value to zero.
_LARGEST_HALF_NORM = 256.0
_SMALLEST_HALF_EPS = 2.0**-24

_OTHER_ADAMS = ("deepspeed.ops.adam.", "bitsandbytes.optim.adam")
_GUARD_HOOKS = 2
_NUMBERS = (int, float)


def is_understood(optimizer: Optimizer, *, is_hooked: bool) -> bool:
    """Return whether the optimizer's arithmetic is known, with nothing but the guard hooked around it."""
    kind = type(optimizer)
    if kind in (SGD, Adam, AdamW):
        return step_hook_count(optimizer) == _GUARD_HOOKS * is_hooked
    return kind.__module__.startswith(_OTHER_ADAMS) and not step_hook_count(optimizer)  # the guard wraps their `step`


def has_unsafe_hparams(optimizer: Optimizer, *, half: bool) -> bool:
    """Return whether a setting other than the learning rate could make the update non-finite."""
    smallest_eps = _SMALLEST_HALF_EPS if half else _SMALLEST_EPS
    for group in optimizer.param_groups:
        eps, decay = group.get("eps"), group.get("weight_decay")
        if isinstance(eps, _NUMBERS) and not eps >= smallest_eps:
            return True
        if isinstance(decay, _NUMBERS) and not abs(decay) <= _LARGEST_SETTING:
            return True
        for rate in (group.get("momentum"), *group.get("betas", ())):
            if isinstance(rate, _NUMBERS) and not 0 <= rate < 1:
                return True
    return False


def assess(*, understood: bool, unsafe_hparams: bool, half: bool, lr: float, gradient: float, weights: float) -> Risk:
    """Judge from the learning rate and the squared norms of the gradient and the weights. NaN is high risk."""
    largest = _LARGEST_HALF_NORM if half else _LARGEST_NORM
    if unsafe_hparams or not abs(lr) <= _LARGEST_SETTING or not gradient * max(lr * lr, 1) <= largest**2:
        return Risk.HIGH
    if not math.isfinite(weights):  # a mask, which weight decay may turn into NaN
        return Risk.HIGH
    return Risk.NONE if understood and not half and weights <= _LARGEST_NORM**2 else Risk.UNKNOWN
