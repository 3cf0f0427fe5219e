"""The files that a replay needs: what goes into them, and diagnosing the step again from them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch import nn, optim

from surefoot._diagnosis import diagnose_recorded
from surefoot._errors import IncidentError
from surefoot._incidents.archive import read_archive
from surefoot._incidents.folders import BATCH, OPTIMIZERS, SETUP, WEIGHTS
from surefoot._records import Diagnosis
from surefoot._replay import RecordedStep
from surefoot._replay.objects import objects_kept
from surefoot._replay.sandbox import assignments_undone, gradients_enabled
from surefoot._state.checksums import checksums
from surefoot._state.modules import (
    Models,
    as_module,
    buffers_by_name,
    is_ordinary,
    modules_by_name,
    parameters_by_name,
    parameters_in,
)
from surefoot._state.rng import RNGState
from surefoot._tensors.layouts import dtype_name
from surefoot._tensors.trees import map_tensors

logger = logging.getLogger("surefoot")

T = TypeVar("T")

# Below this size frozen weights are saved like the others, so that any model of the same shape can replay.
_MAX_SAVED_FROZEN_BYTES = 2**18


@dataclass
class SavedWeights:
    """The weights in the folder of an earlier incident, which lies beside that of its repeat."""

    folder: str
    step: int
    checksum: int | None


@dataclass
class _Setup:
    """The tree in SETUP."""

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)

    random: dict[str, torch.Tensor]
    parameters: dict[str, str]
    frozen: list[str]
    training: dict[str, bool]
    #: The checksums of the frozen parameters that are not in WEIGHTS. Version 1 has none.
    left_out: dict[str, int] = field(default_factory=dict)
    #: That of the other parameters and the buffers. Versions 1 and 2 have none.
    checksum: int | None = None
    weights_in: SavedWeights | None = None


def frozen_checksums(model: nn.Module) -> dict[int, int]:
    """Return a checksum of each frozen parameter by its id, or none if they are small. Reads each once."""
    frozen = [p for p in parameters_in(model) if not (p.requires_grad or p.is_meta or nn.parameter.is_lazy(p))]
    if sum(p.numel() * p.element_size() for p in frozen) <= _MAX_SAVED_FROZEN_BYTES:
        return {}
    return dict(zip(map(id, frozen), checksums(frozen), strict=True))


def unchanged_frozen(model: nn.Module, at_start: dict[int, int]) -> dict[str, int]:
    """Return by name the checksums of the frozen parameters that are as the run found them."""
    now = frozen_checksums(model) if at_start else {}
    same = {key for key, checksum in now.items() if at_start.get(key) == checksum}
    return {name: now[id(p)] for name, p in parameters_by_name(model).items() if id(p) in same}


def weights_checksum(model: nn.Module, left_out: dict[str, int]) -> int | None:
    """Return a checksum of the `weights_tree`, if there is one. Reads each tensor once."""
    weights = weights_tree(model, left_out)
    return None if weights is None else sum(checksums(t for t in weights.values() if not nn.parameter.is_lazy(t)))


def setup_tree(
    model: nn.Module,
    rng_state: RNGState,
    left_out: dict[str, int],
    checksum: int | None,
    weights_in: SavedWeights | None,
) -> dict[str, Any]:
    """Return the RNG state, and all about the model but its values."""
    return {
        "random": rng_state.to_tensors(),
        "parameters": _outline(model),
        "frozen": [name for name, p in parameters_by_name(model).items() if not p.requires_grad],
        "training": {name: module.training for name, module in modules_by_name(model).items()},
        "left_out": left_out,
        "checksum": checksum,
        "weights_in": weights_in and asdict(weights_in),
    }


def weights_tree(model: nn.Module, left_out: dict[str, int]) -> dict[str, torch.Tensor] | None:
    """Return the parameters and buffers, unless some are sharded or otherwise not whole in this process."""
    tensors = {
        name: t for name, t in (parameters_by_name(model) | buffers_by_name(model)).items() if name not in left_out
    }
    return tensors if all(map(is_ordinary, tensors.values())) else None


def optimizers_tree(model: nn.Module, optimizers: Sequence[optim.Optimizer]) -> list[dict[str, Any]] | None:
    """Return for each optimizer its class's name, and each of the model's parameters' learning rate and state."""
    if not optimizers or not all(is_ordinary(p) for p in parameters_in(model) if p.requires_grad):
        return None
    names = {parameter: name for name, parameter in parameters_by_name(model).items()}
    return [
        {
            "class": type(optimizer).__name__,
            "lr": {
                names[p]: group.get("lr") for group in optimizer.param_groups for p in group["params"] if p in names
            },
            "state": {names[p]: state for p, state in optimizer.state.items() if p in names},
        }
        for optimizer in optimizers
    ]


def _outline(model: nn.Module) -> dict[str, str]:
    """Return each parameter's type and shape, by which a model is recognised."""
    return {
        name: "uninitialised" if nn.parameter.is_lazy(p) else f"{dtype_name(p.dtype)}{list(p.shape)}"
        for name, p in parameters_by_name(model).items()
    }


def replay(
    folder: Path,
    step: int,
    given: Models,
    loss_fn: Callable[[Any, Any], Any],
    optimizer: optim.Optimizer | None,
    batch: Any,
    *,
    in_update: bool,
) -> Diagnosis | None:
    """Do what `Incident.replay` describes."""
    model = as_module(given)
    if in_update and optimizer is None:
        raise IncidentError(
            f"The fault of step {step} was in the optimizer's update. "
            "Pass one like it, as replay(model, loss_fn, optimizer=optimizer)."
        )
    _check_files(folder, step, needs_batch=batch is None)
    device = next((p.device for p in parameters_in(model) if not p.is_cpu), torch.device("cpu"))
    setup = _read(folder / SETUP, device, _Setup)
    _check_model(folder, setup.parameters, _outline(model))
    if batch is None:
        batch = read_archive(folder / BATCH, device)

    with gradients_enabled(), assignments_undone(model), objects_kept(filter(None, [optimizer])):
        _set_modes(model, setup)
        source, left_out = _find_weights(folder, step, setup, device)
        if (source / WEIGHTS).exists():
            _check_frozen(folder, model, left_out)
            _set_weights(source, model, _read(source / WEIGHTS, device, dict[str, torch.Tensor]))
        if optimizer is not None and (source / OPTIMIZERS).exists():
            stored = _read(source / OPTIMIZERS, device, list[dict[str, Any]])
            _set_optimizer_state(source, model, optimizer, stored)
        elif in_update:
            logger.warning("%s has no optimizer state, so the replay uses the optimizer as it is.", folder)
        recorded = RecordedStep(batch, lambda _, data: loss_fn(given, data), RNGState.from_tensors(setup.random))
        return diagnose_recorded(model, recorded, optimizer)


def _find_weights(folder: Path, step: int, setup: _Setup, device: torch.device) -> tuple[Path, dict[str, int]]:
    """Return the folder to take the weights from, and those that it leaves out. Warn if they are not the step's."""
    missing = f"{folder} has no weights, so the replay uses those that the model has now."
    if (earlier := setup.weights_in) is None:
        if not (folder / WEIGHTS).exists():
            logger.warning("%s", missing)
        return folder, setup.left_out
    source = folder.parent / Path(earlier.folder).name
    other = _read(source / SETUP, device, _Setup) if (source / WEIGHTS).exists() and (source / SETUP).exists() else None
    if other is None or other.checksum != earlier.checksum:  # another run may have taken the name
        logger.warning("%s It repeats step %d, whose weights are no longer in %s.", missing, earlier.step, source)
        return folder, setup.left_out
    if setup.checksum is None or setup.checksum != other.checksum:
        logger.warning(
            "Step %d repeats the fault of step %d, so its own weights were not saved. The replay uses the earlier "
            "ones in %s. If it is healthy, that may be why: test a fix on step %d.",
            *(step, earlier.step, source, earlier.step),
        )
    return source, other.left_out


def _read(path: Path, device: torch.device, kind: type[T]) -> T:
    try:
        config = None if kind is _Setup else _Setup.__pydantic_config__
        return TypeAdapter(kind, config=config).validate_python(read_archive(path, device))
    except ValidationError as error:
        raise IncidentError(f"Cannot open {path}: it does not hold what a file of this name should.") from error


def _check_files(folder: Path, step: int, *, needs_batch: bool) -> None:
    if not (folder / SETUP).exists():
        reason = f"{folder} has no {SETUP}. The step was not recorded, or the file did not fit or was deleted"
    elif needs_batch and not (folder / BATCH).exists():
        reason = (
            f"{folder} has no {BATCH}. The batch was not seen, did not fit, or save_batch was False. "
            "If you have it, pass it as replay(model, loss_fn, batch=batch)"
        )
    else:
        return
    raise IncidentError(f"Cannot replay step {step}: {reason}.")


def _check_model(folder: Path, stored: dict[str, str], given: dict[str, str]) -> None:
    differences = [
        f"{name} was {stored.get(name, 'absent')} and is now {given.get(name, 'absent')}"
        for name in stored | given
        if stored.get(name) != given.get(name)
    ]
    if differences:
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise _wrong_model(folder, "; ".join(differences[:3]) + more)


def _check_frozen(folder: Path, model: nn.Module, left_out: dict[str, int]) -> None:
    parameters = parameters_by_name(model)
    now = checksums(parameters[name] for name in left_out)
    if different := [name for name, checksum in zip(left_out, now, strict=True) if checksum != left_out[name]]:
        raise IncidentError(
            f"Cannot replay {folder}: frozen weights that the run did not change are not saved, and {len(different)} "
            f"of this model's have other values, such as {different[0]}. Load the weights that the run started from."
        )


def _wrong_model(folder: Path, reason: str) -> IncidentError:
    return IncidentError(f"Cannot replay {folder}, which was saved from a different model: {reason}.")


def _set_modes(model: nn.Module, setup: _Setup) -> None:
    for name, module in modules_by_name(model).items():
        module.training = setup.training.get(name, setup.training[""])
    frozen = set(setup.frozen)
    for name, parameter in parameters_by_name(model).items():
        parameter.requires_grad = name not in frozen


def _set_weights(folder: Path, model: nn.Module, weights: dict[str, torch.Tensor]) -> None:
    modules, tensors = modules_by_name(model), parameters_by_name(model) | buffers_by_name(model)
    if not all(is_ordinary(tensors[name]) for name in weights.keys() & tensors.keys()):
        raise IncidentError(f"Cannot replay {folder} on a sharded or meta model. Build it whole, in one process.")
    for name, stored in weights.items():
        owner, _, attribute = name.rpartition(".")
        if name in tensors:
            # Swapping the memory needs no backup, and optimizers and ties still point at the same objects.
            tensors[name].data = stored.detach().to(tensors[name].device)
        elif hasattr(modules.get(owner), attribute):  # a buffer that is None until the first forward pass
            setattr(modules[owner], attribute, stored)
        else:
            raise _wrong_model(folder, f"this one has no buffer {name}")


def _set_optimizer_state(
    folder: Path, model: nn.Module, optimizer: optim.Optimizer, stored: list[dict[str, Any]]
) -> None:
    """Set the state and learning rates. Other settings stay the caller's, so that a fix can be tried."""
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
    optimizer.state = defaultdict(dict, state)
    groups = []
    for group in optimizer.param_groups:
        rates = (match["lr"][names[p]] for p in group["params"] if p in names)
        groups.append({**group, "lr": next(rates, group.get("lr"))})
    optimizer.param_groups = groups


def _beside(parameter: torch.Tensor, state: Any) -> Any:
    """Move state to its parameter's device, except for a step count that the optimizer kept on the CPU."""
    return map_tensors(lambda t: t if t.is_cpu and t.dim() == 0 else t.to(parameter.device), state)
