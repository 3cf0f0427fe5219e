"""Copies of an optimizer's and a scheduler's state that never alias it, and go back in place.

`Optimizer.load_state_dict` will not do: it adopts the tensors it is given, replaces the parameter groups, and knows
nothing of the state that other libraries' optimizers keep in attributes and inner optimizers.
"""

import operator
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn, optim
from torch.optim import Optimizer

from surefoot._state.buffers import overwrite
from surefoot._state.copies import copy_tree, restored
from surefoot._state.optimizer_set import OptimizerSet
from surefoot._tensors.trees import clone_tree, leaves

#: Attributes that hold no training state. The last two are lent by a GradScaler for one step.
_NOT_STATE = frozenset({"param_groups", "defaults", "_opt_called", "grad_scale", "found_inf"})
_PLAIN_VALUES = (Tensor, int, float, str, type(None))
_TWO_MOMENTS = (optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta, optim.Rprop)

is_set: Any = partial(operator.is_not, None)
_grad, _params = operator.attrgetter("grad"), operator.itemgetter("params")

OptimizerState = list[dict[str, Any]]
#: What stands for each parameter in a saved state, by the parameter's `id`.
Names = Mapping[int, Hashable]
#: By group, the parameters of the optimizers whose groups are empty between updates, as under ZeRO 3.
parameters_held_elsewhere: WeakKeyDictionary[Optimizer, list[list[Tensor]]] = WeakKeyDictionary()


def groups_of(optimizer: Optimizer) -> list[tuple[dict[str, Any], list[Tensor]]]:
    """Return each parameter group with its parameters."""
    groups = optimizer.param_groups
    return list(zip(groups, parameters_held_elsewhere.get(optimizer) or [g["params"] for g in groups], strict=True))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all groups. The list may be the optimizer's own, so it must not be changed."""
    groups = parameters_held_elsewhere.get(optimizer) if parameters_held_elsewhere else None
    groups = groups or list(map(_params, optimizer.param_groups))
    return groups[0] if len(groups) == 1 else [*chain.from_iterable(groups)]


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the gradients that there are, with no Python loop, as this runs in every step."""
    return list(filter(is_set, map(_grad, parameters)))


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers that a wrapper such as Lookahead or SAM holds in its attributes, at any depth."""
    if isinstance(optimizer, OptimizerSet):  # in a copy, the one that steps is no member
        known = dict.fromkeys([*optimizer.members, *filter(None, [optimizer.stepping])])
        return [each for member in known for each in with_inner(member)]
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            found.extend(member for member in members if isinstance(member, Optimizer) and member not in found)
    return found[1:]


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    return [optimizer, *inner_optimizers(optimizer)]


def state_tensors(optimizer: Optimizer) -> list[Tensor]:
    """Return the tensors in the `state` of an optimizer and of those inside it."""
    states = {id(state): state for member in with_inner(optimizer) for state in member.state.values()}.values()
    return [v for state in states if isinstance(state, dict) for v in state.values() if isinstance(v, Tensor)]


def without_paged(tensors: list[Tensor]) -> list[Tensor]:
    """Leave out what bitsandbytes keeps in managed GPU memory. It claims the CPU, and a read would move it there."""
    return [tensor for tensor in tensors if not getattr(tensor, "is_paged", False)]


def state_to_come(optimizer: Optimizer) -> list[Tensor]:
    """Return a stand-in for each tensor that the first update will allocate, as far as torch's own optimizers go."""
    return [
        parameter
        for member in with_inner(optimizer)
        if not (state_tensors(member) or isinstance(member, OptimizerSet))
        for group, parameters in groups_of(member)
        for parameter in parameters * _state_tensors_per_parameter(member, group)
        if parameter.requires_grad
    ]


def _state_tensors_per_parameter(optimizer: Optimizer, group: dict[str, Any]) -> int:
    if isinstance(optimizer, _TWO_MOMENTS):
        return 2 + bool(group.get("amsgrad"))
    if not type(optimizer).__module__.startswith("torch.optim."):
        return 0  # it may be quantized or factored, and a guess that is too high would refuse a run that fits
    averages = isinstance(optimizer, (optim.RMSprop, optim.ASGD)) + bool(group.get("centered"))
    return averages + bool(group.get("momentum"))


def optimizer_state(optimizer: Optimizer, names: Names) -> OptimizerState:
    """Return the live groups and attributes, `state` among them, of an optimizer and of each one inside it."""
    seen: set[int] = set()
    states = []
    for member in with_inner(optimizer):
        attributes = {}
        for key, value in () if isinstance(member, OptimizerSet) else vars(member).items():
            if isinstance(value, dict):
                if id(value) in seen:  # wrappers often share one `state` with their inner optimizer
                    continue
                seen.add(id(value))
                value = {("parameter", names.get(id(k))) if isinstance(k, Tensor) else k: v for k, v in value.items()}
            if _is_state(key, value):
                attributes[key] = value
        groups = [group | {"params": [names[id(p)] for p in held]} for group, held in groups_of(member)]
        states.append({"groups": groups, "attributes": attributes})
    return states


def _is_state(key: str, value: Any) -> bool:
    if key == "state" or key in _NOT_STATE or key.endswith("hooks"):
        return key == "state"
    values = list(value.values()) if isinstance(value, dict) else value
    return all(isinstance(leaf, _PLAIN_VALUES) and not isinstance(leaf, nn.Parameter) for _, leaf in leaves(values))


def restore_optimizer_state(optimizer: Optimizer, saved: OptimizerState, names: Names) -> None:
    """Put back a copy of `optimizer_state`. Parameters that were added since lose their state."""
    for member, state in zip(with_inner(optimizer), saved, strict=False):
        for group, settings in zip(member.param_groups, state["groups"], strict=False):
            for key in group.keys() - settings.keys():
                # A counter that the first update made must go, and what a later scheduler added must stay.
                if type(group[key]) is int or (isinstance(group[key], Tensor) and not key.endswith("lr")):
                    del group[key]
        restore_group_settings(member, state["groups"])
        for key, value in state["attributes"].items():
            live = vars(member).get(key)
            if not _is_state(key, live):
                continue
            if isinstance(live, dict) and isinstance(value, dict):
                _refill(live, value, member, names)
            else:
                vars(member)[key] = restored(value, live, in_place=True)


def _refill(live: dict[Any, Any], saved: dict[Any, Any], optimizer: Optimizer, names: Names) -> None:
    owners = {("parameter", names[id(p)]): (p, group) for group, held in groups_of(optimizer) for p in held}
    before = dict(live)
    live.clear()
    for key, value in saved.items():
        if key in owners:
            parameter, group = owners[key]
            live[parameter] = state = restored(value, before.get(parameter), in_place=True, like=parameter)
            counts_on_cpu = not (group.get("fused") or group.get("capturable"))
            if parameter not in before and counts_on_cpu and isinstance(state, dict) and "step" in state:
                state["step"] = copy_tree(value["step"], None)
        elif not (isinstance(key, tuple) and key[:1] == ("parameter",)):
            live[key] = restored(value, before.get(key), in_place=True)


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return a copy of each parameter group's learning rate and other settings."""
    return [
        {key: value.clone() if isinstance(value, Tensor) else value for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]


def restore_group_settings(optimizer: Optimizer, saved: list[dict[str, Any]]) -> None:
    for group, settings in zip(optimizer.param_groups, saved, strict=False):  # groups may have been added
        for key in settings.keys() - {"params"}:
            group[key] = restored(settings[key], group.get(key), in_place=True)


def updated_parameters(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Return, once each, the parameters of the optimizers and of those inside them, such as fp32 master weights."""
    members = [member for optimizer in optimizers for member in with_inner(optimizer)]
    return list({id(parameter): parameter for member in members for parameter in parameters_of(member)}.values())


class SavedUpdate:
    """An optimizer's parameters and state from before an update."""

    def __init__(self, optimizer: Optimizer, device: str | None) -> None:
        parameters = updated_parameters([optimizer])
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._values = copy_tree(self._parameters, device)
        self._state = copy_tree(optimizer_state(optimizer, _ids(optimizer)), device)

    def restore(self, optimizer: Optimizer) -> None:
        for parameter, values in zip(self._parameters, self._values, strict=True):
            overwrite(parameter, values)
        restore_optimizer_state(optimizer, self._state, _ids(optimizer))


def _ids(optimizer: Optimizer) -> Names:
    return {id(parameter): id(parameter) for parameter in updated_parameters([optimizer])}


def restore_schedulers(schedulers: list[Any], saved: list[dict[str, Any]]) -> None:
    for scheduler, state in zip(schedulers, saved, strict=True):
        scheduler.load_state_dict(clone_tree(state))
