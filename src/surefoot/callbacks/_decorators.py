"""Decorators that turn a function of the state into a callback. They stack in any order."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from surefoot.callbacks._decorated import Decorated, required_arguments

Function = Callable[..., Any]


def add_to_loss(function: Function) -> Decorated:
    """Add the function's result to the loss, out of place, in training and validation. Metrics count it."""
    return replace(_decorated(function), adds_to_loss=True)


def once(function: Function) -> Decorated:
    """Call the function or hook method only the first time that it is due."""
    return replace(_decorated(function), once=True)


def once_per_epoch(function: Function) -> Decorated:
    """Call the function or hook method only the first time that it is due in each epoch."""
    return replace(_decorated(function), once_per_epoch=True)


def only_if(predicate: Function) -> Callable[[Function], Decorated]:
    """Call the function or hook method only when `predicate(state)`, or `predicate(self, state)`, is true."""
    if not callable(predicate):
        raise TypeError(f"only_if needs a function of the state, not {predicate!r}.")
    condition = (predicate, len(required_arguments(predicate)) == 2)

    def decorate(function: Function) -> Decorated:
        inner = _decorated(function)
        return replace(inner, predicates=(condition, *inner.predicates))

    return decorate


def _decorated(function: Function) -> Decorated:
    if not callable(function):
        raise TypeError(f"A callback decorator needs a function of the state, not {function!r}.")
    return function if isinstance(function, Decorated) else Decorated(function)


def _hook_decorator(hook: str) -> Callable[[Function], Decorated]:
    def decorate(function: Function) -> Decorated:
        inner = _decorated(function)
        return replace(inner, hooks=inner.hooks | {hook})

    decorate.__name__ = decorate.__qualname__ = hook
    decorate.__doc__ = f"Turn a function of the state into a callback that runs at `Callback.{hook}`."
    return decorate


on_init = _hook_decorator("on_init")
on_start = _hook_decorator("on_start")
on_start_epoch = _hook_decorator("on_start_epoch")
on_start_training = _hook_decorator("on_start_training")
on_sample = _hook_decorator("on_sample")
on_forward = _hook_decorator("on_forward")
on_criterion = _hook_decorator("on_criterion")
on_backward = _hook_decorator("on_backward")
on_step_training = _hook_decorator("on_step_training")
on_end_training = _hook_decorator("on_end_training")
on_start_validation = _hook_decorator("on_start_validation")
on_sample_validation = _hook_decorator("on_sample_validation")
on_forward_validation = _hook_decorator("on_forward_validation")
on_criterion_validation = _hook_decorator("on_criterion_validation")
on_step_validation = _hook_decorator("on_step_validation")
on_end_validation = _hook_decorator("on_end_validation")
on_end_epoch = _hook_decorator("on_end_epoch")
on_checkpoint = _hook_decorator("on_checkpoint")
on_end = _hook_decorator("on_end")
