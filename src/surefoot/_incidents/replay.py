"""Lends a stored state to the caller's model and optimizer for as long as it takes to diagnose the step."""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn, optim

from surefoot._diagnosis import diagnose
from surefoot._errors import IncidentError
from surefoot._incidents.archive import read_archive
from surefoot._incidents.capture import outline
from surefoot._incidents.incident import Incident
from surefoot._incidents.layout import BATCH, OPTIMIZERS, SETUP, WEIGHTS
from surefoot._records import Diagnosis
from surefoot._tensors.randomness import RandomState
from surefoot._tensors.trees import map_tensors
from surefoot._tensors.unwrapped import (
    Models,
    as_module,
    buffers_by_name,
    is_ordinary,
    modules_by_name,
    parameters_by_name,
)

logger = logging.getLogger("surefoot")


def replay(
    incident: Incident,
    given: Models,
    loss_fn: Callable[[Any, Any], Any],
    optimizer: optim.Optimizer | None,
    batch: Any,
) -> Diagnosis | None:
    """Do what `Incident.replay` describes."""
    model = as_module(given)
    in_update = incident.diagnosis is not None and incident.diagnosis.phase == "optimizer"
    if in_update and optimizer is None:
        raise IncidentError(
            f"The fault of step {incident.step} was in the optimizer's update. "
            "Pass one like it, as replay(model, loss_fn, optimizer=optimizer)."
        )
    folder = _replayable_folder(incident, needs_batch=batch is None)
    device = next((p.device for p in model.parameters() if not p.is_cpu), torch.device("cpu"))
    setup = read_archive(folder / SETUP, device)
    _check_model(folder, setup["parameters"], outline(model))
    if batch is None:
        batch = read_archive(folder / BATCH, device)

    with ExitStack() as undo:
        _lend_modes(undo, model, setup)
        if (folder / WEIGHTS).exists():
            _lend_weights(undo, folder, model, read_archive(folder / WEIGHTS, device))
        else:
            logger.warning("%s has no weights, so the replay uses those that the model has now.", folder)
        if optimizer is not None and (folder / OPTIMIZERS).exists():
            _lend_optimizer_state(undo, folder, model, optimizer, read_archive(folder / OPTIMIZERS, device))
        elif in_update:
            logger.warning("%s has no optimizer state, so the replay uses the optimizer as it is.", folder)
        undo.callback(RandomState.capture().restore)
        RandomState.from_tensors(setup["random"]).restore()
        return diagnose(model, batch, lambda _, data: loss_fn(given, data), optimizer=optimizer)


def _replayable_folder(incident: Incident, *, needs_batch: bool) -> Path:
    folder = incident.directory
    if incident.kind != "fault":
        reason = f"it was a {incident.kind}, and only a fault has one step to blame"
    elif folder is None or not folder.exists():
        reason = "it was not saved, or its folder has been deleted"
    elif not (folder / SETUP).exists():
        reason = (
            f"{folder} has no {SETUP}. The step did not run under guard.watch or guard.step, "
            "or the state from before it was lost or did not fit"
        )
    elif needs_batch and not (folder / BATCH).exists():
        reason = (
            f"{folder} has no {BATCH}. The batch was not seen, did not fit, or save_batch was False. "
            "If you have it, pass it as replay(model, loss_fn, batch=batch)"
        )
    else:
        return folder
    raise IncidentError(f"Cannot replay step {incident.step}: {reason}.")


def _check_model(folder: Path, stored: dict[str, str], given: dict[str, str]) -> None:
    differences = [
        f"{name} was {stored.get(name, 'absent')} and is now {given.get(name, 'absent')}"
        for name in stored | given
        if stored.get(name) != given.get(name)
    ]
    if differences:
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise _wrong_model(folder, "; ".join(differences[:3]) + more)


def _wrong_model(folder: Path, reason: str) -> IncidentError:
    return IncidentError(f"Cannot replay {folder}, which was saved from a different model: {reason}.")


def _lend(undo: ExitStack, owner: object, attribute: str, value: object) -> None:
    original = getattr(owner, attribute)
    setattr(owner, attribute, value)
    undo.callback(setattr, owner, attribute, original)


def _lend_modes(undo: ExitStack, model: nn.Module, setup: dict[str, Any]) -> None:
    for name, module in modules_by_name(model).items():
        _lend(undo, module, "training", setup["training"].get(name, setup["training"][""]))
    frozen = set(setup["frozen"])
    for name, parameter in parameters_by_name(model).items():
        _lend(undo, parameter, "requires_grad", name not in frozen)


def _lend_weights(undo: ExitStack, folder: Path, model: nn.Module, weights: dict[str, torch.Tensor]) -> None:
    modules, tensors = modules_by_name(model), parameters_by_name(model) | buffers_by_name(model)
    if not all(map(is_ordinary, tensors.values())):
        raise IncidentError(f"Cannot replay {folder} on a sharded or meta model. Build it whole, in one process.")
    # Autocast remembers its casts of parameters, and cannot tell that their values were swapped.
    torch.clear_autocast_cache()
    undo.callback(torch.clear_autocast_cache)
    for name, stored in weights.items():
        owner, _, attribute = name.rpartition(".")
        if name in tensors:
            # Swapping the memory needs no backup, and optimizers and ties still point at the same objects.
            _lend(undo, tensors[name], "data", stored.detach().to(tensors[name].device))
        elif hasattr(modules.get(owner), attribute):  # a buffer that is None until the first forward pass
            _lend(undo, modules[owner], attribute, stored)
        else:
            raise _wrong_model(folder, f"this one has no buffer {name}")


def _lend_optimizer_state(
    undo: ExitStack, folder: Path, model: nn.Module, optimizer: optim.Optimizer, stored: list[dict[str, Any]]
) -> None:
    """Lend the state and learning rates. Other settings stay the caller's, so that a cure can be tried."""
    parameters = parameters_by_name(model)
    names = {parameter: name for name, parameter in parameters.items()}
    updated = {names[p] for group in optimizer.param_groups for p in group["params"] if p in names}
    kind = type(optimizer).__name__
    match = next((s for s in stored if s["class"] == kind and s["lr"].keys() == updated), None)
    if match is None:
        known = " and ".join(f"{s['class']} over {len(s['lr'])}" for s in stored)
        raise IncidentError(
            f"Cannot replay {folder}: it was saved from a different optimizer. The run had {known} of the "
            f"model's parameters, and this is {kind} over {len(updated)}."
        )
    state = {parameters[name]: _beside(parameters[name], values) for name, values in match["state"].items()}
    _lend(undo, optimizer, "state", defaultdict(dict, state))
    groups = []
    for group in optimizer.param_groups:
        rates = (match["lr"][names[p]] for p in group["params"] if p in names)
        groups.append({**group, "lr": next(rates, group.get("lr"))})
    _lend(undo, optimizer, "param_groups", groups)


def _beside(parameter: torch.Tensor, state: Any) -> Any:
    """Move state to its parameter's device, except for a step count that the optimizer kept on the CPU."""
    return map_tensors(lambda t: t if t.is_cpu and t.dim() == 0 else t.to(parameter.device), state)
