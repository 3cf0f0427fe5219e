"""Lets a step that will be skipped get past the functions that raise on a NaN.

Each function takes the thread, the function that it stands in for, and that function's arguments. Where activation
checkpointing runs a call again, the thread is None: the forward pass has already decided to go on.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, transform_to

from surefoot._compat.interception import in_custom_forward, without_dispatch_modes
from surefoot._compat.subclasses import dispatches_itself
from surefoot._recording.thread import RecordingThread
from surefoot._tensors.scan import is_finite

Thread = RecordingThread | None
_POSITIVE = (constraints.greater_than, constraints.greater_than_eq)


def binary_cross_entropy(thread: Thread, run: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Give a NaN loss for probabilities or targets that are not finite."""
    if len(args) < 2 or (flag := _screen(thread, args[:2], "all elements of input should be between 0 and 1")) is None:
        return run(*args, **kwargs)
    loss = run(_cleaned(args[0], 0.5), _cleaned(args[1], 0.5), *args[2:], **kwargs)
    with without_dispatch_modes():
        return loss - flag.to(loss.dtype)


def multinomial(thread: Thread, run: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Draw evenly from weights that are not finite."""
    if not args or _screen(thread, args[:1], "probability tensor contains either `inf`, `nan` or element < 0") is None:
        return run(*args, **kwargs)
    return run(_cleaned(args[0], 1), *args[1:], **kwargs)


def _cleaned(tensor: Tensor, value: float) -> Tensor:
    """Checkpointing counts the saved tensors and the operations of both runs, so this adds to neither."""
    with without_dispatch_modes():
        copy = tensor.clone()
        copy.detach().nan_to_num_(value, value, value)
    return copy


def _screen(thread: Thread, tensors: tuple[Any, ...], message: str) -> Tensor | None:
    """Return None to run a kernel as it was called, or else 0, or NaN if it must be kept from these tensors.

    On CUDA the kernel's own check would end the process, and to look first would cost a sync at every step.
    """
    if not all(
        isinstance(tensor, Tensor) and tensor.is_floating_point() and not dispatches_itself(type(tensor))
        for tensor in tensors
    ):
        return None
    is_deferred = not tensors[0].is_cpu
    # A reentrant checkpoint is a custom Function, so it trains with gradients off.
    if is_deferred and thread and not (torch.is_grad_enabled() or in_custom_forward()):
        return None
    with without_dispatch_modes():
        if not is_deferred and (all(map(is_finite, tensors)) or not _may_go_on(thread, RuntimeError(message))):
            return None
        flag = torch.stack([tensor.detach().sum(dtype=torch.float32) for tensor in tensors]).sum() * 0
        if is_deferred and thread:
            earlier = thread.flags.get(flag.device)
            thread.flags[flag.device] = flag if earlier is None else earlier + flag
    return flag


def _may_go_on(thread: Thread, error: Exception) -> bool:
    return thread is None or thread.may_go_on(error)


def distribution(thread: Thread, run: Callable[..., None], self: Distribution, *args: Any, **kwargs: Any) -> None:
    """Replace a distribution's parameters that are not finite, or are not positive as a standard deviation must be."""
    try:
        run(self, *args, **kwargs)
    except ValueError as error:
        rules = {name: rule for name, rule in self.arg_constraints.items() if isinstance(vars(self).get(name), Tensor)}
        faulty = [name for name, rule in rules.items() if _is_fault(getattr(self, name), rule)]
        if not faulty or not _may_go_on(thread, error):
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


def sample(thread: Thread, run: Callable[..., None], self: Distribution, value: Any) -> None:
    """Let `log_prob` take a value that is not finite."""
    try:
        run(self, value)
    except ValueError as error:
        is_fault = "invalid values" in str(error) and not is_finite(value)
        if not is_fault or not _may_go_on(thread, error):
            raise
