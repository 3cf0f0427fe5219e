"""Recognises optimizers that are one run although each has a single parameter: Pyro's, or those in a backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch.optim import Optimizer

from surefoot._auto.models import find_models
from surefoot._compat.compiler import eagerly
from surefoot._compat.gradient_hooks import acts_on_its_gradient
from surefoot._distributed.ranks import has_several_ranks
from surefoot._patching import wrap
from surefoot._state.optimizer import parameters_of

#: More optimizers than these belong to separate runs, such as the clients in federated learning, or to one set.
MAX_TOGETHER = 8


def members_with(in_use: list[Optimizer], waiting: list[Optimizer]) -> list[Optimizer]:
    """Return the optimizers that make up a set with those in use, or none if they are ordinary ones."""
    if has_several_ranks():
        return []
    singles = list(filter(_has_one_parameter, dict.fromkeys(in_use + waiting)))
    if len(in_use) > MAX_TOGETHER:
        is_set = len(singles) > MAX_TOGETHER or all(map(_is_hooked, in_use))
    elif set(in_use).isdisjoint(singles):
        is_set = False
    else:  # a sweep may have many as well, but then no model has two
        is_set = len(in_backward(singles)) > 1
        is_set = is_set or (len(singles) > MAX_TOGETHER and 0 < len(find_models(singles, None)) < len(singles))
    return list(dict.fromkeys(in_use + singles)) if is_set else []


def in_backward(optimizers: list[Optimizer]) -> list[Optimizer]:
    return [each for each in optimizers if _has_one_parameter(each) and _is_hooked(each)]


class LateOptimizers:
    """Reports the first step of each that is built for one parameter between a backward pass and its update.

    torch's step hooks would come too late to keep another library's optimizer from running.
    """

    def __init__(self, take: Callable[[Optimizer], bool]) -> None:
        """`take` returns whether it has given the optimizer a guard."""
        self._take = take
        self._unwrap: WeakKeyDictionary[Optimizer, Callable[[], None]] = WeakKeyDictionary()

    def note(self, optimizer: Optimizer) -> None:
        is_late = _has_one_parameter(optimizer) and parameters_of(optimizer)[0].is_leaf
        if is_late and parameters_of(optimizer)[0].grad is not None and not has_several_ranks():
            self._unwrap[optimizer] = wrap(optimizer, "step", partial(eagerly(self._first_step), ref(optimizer)))

    def forget(self) -> None:
        while self._unwrap:
            self._unwrap.popitem()[1]()

    def _first_step(self, reference: ref[Optimizer], step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (optimizer := reference()) is not None:
            self._unwrap.pop(optimizer)()
            if not any(map(callable, (*args, *kwargs.values()))) and self._take(optimizer):
                step = optimizer.step
        return step(*args, **kwargs)


def _has_one_parameter(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "param_groups") and len(parameters_of(optimizer)) == 1


def _is_hooked(optimizer: Optimizer) -> bool:
    return any(map(acts_on_its_gradient, parameters_of(optimizer)))
