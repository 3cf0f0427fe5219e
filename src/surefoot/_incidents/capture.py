"""Reads from a scene the tree that goes in each file, or None for no file. Nothing is copied or gathered."""

from typing import Any

import torch

from surefoot._incidents.scene import Scene
from surefoot._tensors.layouts import dtype_name
from surefoot._tensors.unwrapped import buffers_by_name, is_ordinary, modules_by_name, parameters_by_name


def outline(model: torch.nn.Module) -> dict[str, str]:
    """Return each parameter's type and shape, by which a model is recognised."""
    return {name: _describe(parameter) for name, parameter in parameters_by_name(model).items()}


def _describe(parameter: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(parameter):
        return "uninitialised"
    return f"{dtype_name(parameter.dtype)}{list(parameter.shape)}"


def setup(scene: Scene) -> dict[str, Any]:
    """The random generators, and all about the model but its values."""
    return {
        "random": scene.random_state.to_tensors(),
        "parameters": outline(scene.model),
        "frozen": [name for name, p in parameters_by_name(scene.model).items() if not p.requires_grad],
        "training": {name: module.training for name, module in modules_by_name(scene.model).items()},
    }


def batch(scene: Scene) -> Any:
    """The batch as it is."""
    return scene.batch


def weights(scene: Scene) -> dict[str, torch.Tensor] | None:
    """The parameters and buffers, unless some are sharded or otherwise not whole in this process."""
    tensors = parameters_by_name(scene.model) | buffers_by_name(scene.model)
    return tensors if all(map(is_ordinary, tensors.values())) else None


def optimizers(scene: Scene) -> list[dict[str, Any]] | None:
    """For each optimizer, its class's name and each of the model's parameters' learning rate and state."""
    if not scene.optimizers or weights(scene) is None:
        return None
    names = {parameter: name for name, parameter in parameters_by_name(scene.model).items()}
    return [
        {
            "class": type(optimizer).__name__,
            "lr": {
                names[p]: group.get("lr") for group in optimizer.param_groups for p in group["params"] if p in names
            },
            "state": {names[p]: state for p, state in optimizer.state.items() if p in names},
        }
        for optimizer in scene.optimizers
    ]
