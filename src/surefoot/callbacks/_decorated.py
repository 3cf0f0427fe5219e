"""A function with the decorators that were stacked on it. They fill in fields, so their order is free."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from surefoot.callbacks._callback import Callback
from surefoot.callbacks._state import State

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
