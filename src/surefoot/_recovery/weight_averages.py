"""Finds the EMAs and other averages of this model's weights, so that a rollback can restore them too.

An average keeps no reference to its model, and two models can have equal weights. The only proof of whose it is comes
when it is updated from that model, so the libraries' update methods are wrapped while a guard may roll back.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from surefoot._patching import PatchGroup, around
from surefoot._state.components import TrainingComponents
from surefoot._state.copies import copy_tree, restored
from surefoot._state.modules import parameters_in


@dataclass
class _Found:
    key: str
    #: The step of its first update, and a copy of its state before that, for the snapshots that are older.
    step: int
    first_state: dict[str, Any] | None


class WeightAverages:
    """The averages that have been updated from this run's parameters, and from no others."""

    def __init__(self, components: TrainingComponents) -> None:
        self._components = components
        #: The step that is running.
        self.step = self._count = 0
        self._seen: WeakSet[Any] = WeakSet()
        self._found: WeakKeyDictionary[Any, _Found] = WeakKeyDictionary()
        #: States restored from disk for averages that this process has not updated yet.
        self._unclaimed: dict[str, Any] = {}
        self.close = _PATCHES.subscribe(self)

    def before_update(self, average: Any, source: nn.Module | Iterable[Tensor]) -> None:
        if average in self._seen:
            return
        self._seen.add(average)
        components, holder = self._components, _holder(average)
        averaged = set(map(id, source.parameters() if isinstance(source, nn.Module) else source))
        is_ours = averaged and averaged <= set(map(id, [*parameters_in(components.model), *components.parameters()]))
        if is_ours and not any(holder is saved for saved in [*components.extra_state, *components.model.modules()]):
            key = f"{type(average).__name__}.{self._count}"
            self._count += 1
            if key in self._unclaimed:
                load_state(holder, self._unclaimed.pop(key))
            self._found[average] = _Found(key, self.step, copy_tree(holder.state_dict(), "cpu"))

    def states(self) -> dict[str, Any]:
        return {found.key: _holder(average).state_dict() for average, found in self._found.items()}

    def forget_before(self, step: int) -> None:
        """Free what only snapshots from before `step` would need."""
        for found in self._found.values():
            if found.step < step:
                found.first_state = None

    def restore(self, states: dict[str, Any], step: int) -> list[str]:
        """Put back the `states` of a step. Return a sentence for each average that could not be put back."""
        self._unclaimed, exceptions = dict(states), []
        for average, found in self._found.items():
            if state := self._unclaimed.pop(found.key, found.first_state if step <= found.step else None):
                exceptions += load_state(_holder(average), state)
            else:
                exceptions.append(f"{type(average).__name__} was NOT restored: max_snapshot_bytes had no room for it.")
        self._unclaimed = copy_tree(self._unclaimed, "cpu")
        return exceptions


def load_state(holder: Any, state: Any) -> list[str]:
    """Load a copy of a state, on the devices that the holder uses now. Return a sentence if that fails."""
    try:
        holder.load_state_dict(restored(state, holder.state_dict(), in_place=False))
    except Exception as error:
        return [f"{type(holder).__name__} was NOT restored: its load_state_dict raised {error!r}."]
    return []


def _holder(average: Any) -> Any:
    return average if hasattr(average, "state_dict") else average.ema  # timm's first ModelEma


def _report(argument: str, update: Callable[..., Any], average: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not (args or argument in kwargs):
        return update(average, *args, **kwargs)
    source, *others = args or [kwargs.pop(argument)]
    if isinstance(source, Iterator):
        source = list(source)
    for listener in _PATCHES.listeners():
        listener.before_update(average, source)
    return update(average, source, *others, **kwargs)


_PATCHES: PatchGroup[WeightAverages] = PatchGroup(
    "rollback",
    average_model=around(functools.partial(_report, "model")),
    average_parameters=around(functools.partial(_report, "parameters")),
)
