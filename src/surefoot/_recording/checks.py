"""Lets a step that will be skipped get past the functions that raise on a NaN.

Each function takes the thread, the function that it stands in for, and that function's arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, transform_to

from surefoot._compat.interception import without_dispatch_modes
from surefoot._compat.subclasses import dispatches_itself
from surefoot._recording.thread import RecordingThread
from surefoot._tensors.scan import is_finite

_POSITIVE = (constraints.greater_than, constraints.greater_than_eq)


def binary_cross_entropy(thread: RecordingThread, run: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Give a NaN loss for probabilities or targets that are not finite."""
    if len(args) < 2 or (flag := _screen(thread, args[:2], "all elements of input should be between 0 and 1")) is None:
        return run(*args, **kwargs)
    loss = run(*(tensor.nan_to_num(0.5, 0.5, 0.5) for tensor in args[:2]), *args[2:], **kwargs)
    return loss - flag.to(loss.dtype)


def multinomial(thread: RecordingThread, run: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Draw evenly from weights that are not finite."""
    if not args or _screen(thread, args[:1], "probability tensor contains either `inf`, `nan` or element < 0") is None:
        return run(*args, **kwargs)
    return run(args[0].detach().nan_to_num(1, 1, 1), *args[1:], **kwargs)


def _screen(thread: RecordingThread, tensors: tuple[Any, ...], message: str) -> Tensor | None:
    """Return None to run a kernel as it was called, or else 0, or NaN if it must be kept from these tensors.

    On CUDA the kernel's own check would end the process, and to look first would cost a sync at every step.
    """
    if not all(
        isinstance(tensor, Tensor) and tensor.is_floating_point() and not dispatches_itself(type(tensor))
        for tensor in tensors
    ):
        return None
    is_deferred = not _is_on_host(tensors[0])
    if is_deferred and not torch.is_grad_enabled():
        return None
    with without_dispatch_modes():
        if not is_deferred and (all(map(is_finite, tensors)) or not thread.may_go_on(RuntimeError(message))):
            return None
        flag = torch.stack([tensor.detach().sum(dtype=torch.float32) for tensor in tensors]).sum() * 0
        if is_deferred:
            earlier = thread.flags.get(flag.device)
            thread.flags[flag.device] = flag if earlier is None else earlier + flag
    return flag


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def distribution(
    thread: RecordingThread, run: Callable[..., None], self: Distribution, *args: Any, **kwargs: Any
) -> None:
    """Replace a distribution's parameters that are not finite, or are not positive as a standard deviation must be."""
    try:
        run(self, *args, **kwargs)
    except ValueError as error:
        rules = {name: rule for name, rule in self.arg_constraints.items() if isinstance(vars(self).get(name), Tensor)}
        faulty = [name for name, rule in rules.items() if _is_fault(getattr(self, name), rule)]
        if not faulty or not thread.may_go_on(error):
            raise
        for name in faulty:
            # Zeros that keep the graph, so that every rank's backward pass reaches the same parameters.
            zeros = getattr(self, name).nan_to_num(0, 0, 0) * 0
            try:
                setattr(self, name, transform_to(rules[name])(zeros))
            except NotImplementedError:
                setattr(self, name, zeros + 1)


def _is_fault(parameter: Tensor, rule: Any) -> bool:
    if constraints.is_dependent(rule) or rule.check(parameter).all():
        return False
    return not is_finite(parameter) or isinstance(getattr(rule, "base_constraint", rule), _POSITIVE)


def sample(thread: RecordingThread, run: Callable[..., None], self: Distribution, value: Any) -> None:
    """Let `log_prob` take a value that is not finite."""
    try:
        run(self, value)
    except ValueError as error:
        is_fault = "invalid values" in str(error) and not is_finite(value)
        if not is_fault or not thread.may_go_on(error):
            raise
