"""The whole state of a run as one tree of plain values and tensors, and putting it back."""

import math
from typing import Any

from torch import Tensor

from surefoot._detect import Detector
from surefoot._guard import copies
from surefoot._guard.run import Run
from surefoot._tensors.buffers import overwrite
from surefoot._tensors.layouts import local
from surefoot._tensors.randomness import RandomState
from surefoot._tensors.trees import leaves

State = dict[str, Any]


def live_state(run: Run, detector: Detector) -> State:
    """Return the run's state. Its tensors are the live ones, so it must be copied or written at once."""
    return {
        "parameters": run.named_parameters(),
        "buffers": dict(run.model.named_buffers()),
        "optimizers": [copies.optimizer_state(optimizer) for optimizer in run.optimizers],
        "groups": [copies.group_settings(optimizer) for optimizer in run.optimizers],
        "schedulers": [scheduler.state_dict() for scheduler in run.schedulers],
        "scaler": run.scaler.state_dict() if run.scaler else {},
        "random": RandomState.capture().to_tensors(),
        "detector": detector.state_dict(),
    }


def restore(run: Run, detector: Detector, state: State) -> None:
    """Put a copied state back, in place. The copy stays independent of the run."""
    for kind, live in (("parameters", run.named_parameters()), ("buffers", dict(run.model.named_buffers()))):
        for name in live.keys() & state[kind].keys():
            overwrite(live[name], state[kind][name])
    for optimizer, saved, groups in zip(run.optimizers, state["optimizers"], state["groups"], strict=True):
        copies.restore_optimizer_state(optimizer, saved)
        copies.restore_group_settings(optimizer, groups)
    copies.restore_schedulers(run.schedulers, state["schedulers"])
    if run.scaler and state["scaler"]:
        run.scaler.load_state_dict(state["scaler"])
    RandomState.from_tensors(state["random"]).restore()
    detector.load_state_dict(state["detector"])
    run.drop_gradients()


def mismatch(run: Run, state: State) -> str | None:
    """Say how a state from another process differs from this run's model, optimizers and schedulers."""
    ours = {name: tuple(local(parameter).shape) for name, parameter in run.named_parameters().items()}
    theirs = {name: tuple(parameter.shape) for name, parameter in state["parameters"].items()}
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            return f"{name} is {theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here"
    for kind, parts in (("optimizers", run.optimizers), ("schedulers", run.schedulers)):
        if len(state[kind]) != len(parts):
            return f"it has {len(state[kind])} {kind}, and the guard has {len(parts)}"
    return None


def bytes_per_rank(state: State) -> int:
    """Return a live state's size, with sharded tensors split evenly so that every rank gets the same number."""
    tensors = [leaf for _, leaf in leaves(state) if isinstance(leaf, Tensor)]
    return sum(math.ceil(tensor.numel() * tensor.element_size() / _shards(tensor)) for tensor in tensors)


def _shards(tensor: Any) -> int:
    placements = enumerate(getattr(tensor, "placements", ()))
    return math.prod(tensor.device_mesh.size(axis) for axis, place in placements if not place.is_replicate())
