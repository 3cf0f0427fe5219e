"""Decorators that turn a function of the state into a callback. They fill in fields, so they stack in any order."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from surefoot.callbacks._callback import Callback
from surefoot.callbacks._state import State

Function = Callable[..., Any]

_LOSS_HOOKS = ("on_criterion", "on_criterion_validation")


@dataclass(eq=False, repr=False)
class Decorated(Callback):
    """A callback that calls one function. With conditions alone, it also stands in for a hook method."""

    function: Callable[..., Any]
    hooks: frozenset[str] = frozenset()
    adds_to_loss: bool = False
    #: Each predicate, and whether it takes the callback before the state.
    predicates: tuple[tuple[Callable[..., Any], bool], ...] = ()
    once: bool = False
    once_per_epoch: bool = False

    def __post_init__(self) -> None:
        self.__name__ = getattr(self.function, "__qualname__", type(self.function).__name__)
        self.__doc__ = self.function.__doc__
        for hook in self.hooks:
            setattr(self, hook, partial(self._call, hook))
        if self.adds_to_loss:
            for hook in _LOSS_HOOKS:
                setattr(self, hook, partial(self._add, hook))

    def __call__(self, state: State) -> Any:
        return self._call("", state)

    def __get__(self, owner: object, _: type | None = None) -> Any:
        is_method = owner is not None and not self.hooks and not self.adds_to_loss
        return partial(self._call_method, owner) if is_method else self

    def __repr__(self) -> str:
        return f"<callback {self.__name__}>"

    def _call(self, hook: str, state: State) -> Any:
        return self.function(state) if self._is_due(self, hook, state) else None

    def _call_method(self, owner: object, state: State) -> Any:
        return self.function(owner, state) if self._is_due(owner, "", state) else None

    def _add(self, hook: str, state: State) -> None:
        if self._is_due(self, hook, state):
            term = self.function(state)
            if term is None:
                raise TypeError(f"{self.__name__} returned None, but add_to_loss needs a term to add.")
            state.loss = state.loss + term

    def _is_due(self, owner: object, hook: str, state: State) -> bool:
        for predicate, takes_owner in self.predicates:
            if not (predicate(owner, state) if takes_owner else predicate(state)):
                return False
        if not self.once and not self.once_per_epoch:
            return True
        now = [state.epoch, state.phase, state.batch_index, hook]
        last = firings(owner).get(self.__name__)
        if state.replaying:  # a batch that is computed again gets what it got the first time
            return last == now
        if last is not None and (self.once or last[0] == state.epoch):
            return False
        vars(owner).setdefault("_firings", {})[self.__name__] = now
        return True


def firings(callback: object) -> dict[str, list[Any]]:
    """Return where each of a callback's `once` and `once_per_epoch` functions last fired."""
    return getattr(callback, "_firings", {})


def restore_firings(callback: object, saved: dict[str, list[Any]]) -> None:
    """Give a callback the record that `firings` returned."""
    if saved or firings(callback):
        vars(callback)["_firings"] = dict(saved)


def required_arguments(function: Callable[..., Any]) -> list[str]:
    """Name the arguments that a Python function or method cannot be called without."""
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        return []
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]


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
