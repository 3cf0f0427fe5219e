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
from surefoot._incidents.layout import BATCH, OPTIMIZERS, SETUP, WEIGHTS
from surefoot._records import Diagnosis
from surefoot._tensors.randomness import RandomState
from surefoot._tensors.unwrapped import buffers_by_name, is_ordinary, modules_by_name, parameters_by_name

logger = logging.getLogger("surefoot")


def replay_folder(
    folder: Path,
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Any],
    optimizer: optim.Optimizer | None,
    batch: Any,
) -> Diagnosis | None:
    """Diagnose the step stored in an incident's folder, on its own batch unless one is given."""
    if not (folder / SETUP).exists():
        raise IncidentError(
            f"Cannot replay {folder}: it has no {SETUP}. That is left out when the state from before the "
            "step was already lost, or there was no room for it."
        )
    if batch is None and not (folder / BATCH).exists():
        raise IncidentError(
            f"Cannot replay {folder}: its batch was not saved (save_batch=False, or there was no room for it). "
            "If you have the batch, pass it as replay(..., batch=batch)."
        )
    device = next((p.device for p in model.parameters() if not p.is_cpu), torch.device("cpu"))
    setup = read_archive(folder / SETUP, device)
    _check_model(folder, setup["parameters"], outline(model))
    if batch is None:
        batch = read_archive(folder / BATCH, device)

    with ExitStack() as undo:
        _lend_modes(undo, model, setup)
        if (weights := _read_if_kept(folder / WEIGHTS, device, "model's own weights")) is not None:
            _lend_weights(undo, folder, model, weights)
        if optimizer and (stored := _read_if_kept(folder / OPTIMIZERS, device, None)):
            _lend_optimizer_state(undo, folder, model, optimizer, stored)
        undo.callback(RandomState.capture().restore)
        RandomState.from_tensors(setup["random"]).restore()
        return diagnose(model, batch, loss_fn, optimizer=optimizer)


def _read_if_kept(path: Path, device: torch.device, fallback: str | None) -> Any:
    if path.exists():
        return read_archive(path, device)
    if fallback:
        logger.warning("%s was not kept, so the replay uses the %s.", path, fallback)
    return None


def _check_model(folder: Path, stored: dict[str, str], given: dict[str, str]) -> None:
    differences = [
        f"{name} is {stored.get(name, 'absent')} in the incident and {given.get(name, 'absent')} in this model"
        for name in stored | given
        if stored.get(name) != given.get(name)
    ]
    if differences:
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise _wrong_model(folder, "; ".join(differences[:3]) + more)


def _wrong_model(folder: Path, reason: str) -> IncidentError:
    return IncidentError(f"Cannot replay {folder}: it was saved from a different model. {reason}.")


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
        raise IncidentError(
            f"Cannot replay {folder} on a sharded or meta model. Build it whole, in one process."
        )
    # Autocast remembers its casts of parameters, and cannot tell that their values were swapped.
    torch.clear_autocast_cache()
    undo.callback(torch.clear_autocast_cache)
    for name, stored in weights.items():
        owner, _, attribute = name.rpartition(".")
        if name in tensors:
            # Swapping the memory needs no backup, and leaves optimizers and ties pointing at the same objects.
            _lend(undo, tensors[name], "data", stored.detach().to(tensors[name].device))
        elif hasattr(modules.get(owner), attribute):  # a buffer that is None until the first forward pass
            _lend(undo, modules[owner], attribute, stored)
        else:
            raise _wrong_model(folder, f"This model has no buffer {name}")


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
    state = {parameters[name]: values for name, values in match["state"].items()}
    _lend(undo, optimizer, "state", defaultdict(dict, state))
    groups = []
    for group in optimizer.param_groups:
        rates = (match["lr"][names[p]] for p in group["params"] if p in names)
        groups.append({**group, "lr": next(rates, group.get("lr"))})
    _lend(undo, optimizer, "param_groups", groups)
