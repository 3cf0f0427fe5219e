"""A model's parts under the names they have without `torch.compile`, DDP and other wrappers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from surefoot._compat.module_tables import buffer_table, child_table, parameter_table, without_fabric
from surefoot._compat.sharding import is_sharded
from surefoot._compat.subclasses import dispatches_itself
from surefoot._tensors.trees import join

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_FSDP_CHILD = "_fsdp_wrapped_module"
_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", _FSDP_CHILD)


def as_module(model: Models) -> nn.Module:
    """Return a module without Fabric's wrapper, and a list or dict of them as one."""
    if isinstance(model, nn.Module):
        return without_fabric(model)
    members = model.values() if isinstance(model, Mapping) else model if isinstance(model, Sequence) else ()
    if not members or not all(isinstance(member, nn.Module) for member in members):
        raise TypeError(f"model must be a torch.nn.Module, or a list or dict of them, not {type(model).__name__}")
    inner = [without_fabric(member) for member in members]
    return nn.ModuleDict(dict(zip(model, inner, strict=True))) if isinstance(model, Mapping) else nn.ModuleList(inner)


def without_fsdp(name: str) -> str:
    """Return a module's or a tensor's name as it was before FSDP1 put a wrapper around each layer."""
    return ".".join(key for key in name.split(".") if key != _FSDP_CHILD)


def modules_by_name(module: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """Return the module and those inside it, without wrappers. A shared one is under each of its names."""
    children = {key: child for key, child in child_table(module).items() if child is not None}
    if isinstance(module, _PARALLEL):
        return modules_by_name(module.module, name)
    if inner := next((key for key in _WRAPPED_CHILDREN if key in children), None):
        return modules_by_name(children[inner], name)
    found = {name: module}
    for key, child in children.items():
        found |= modules_by_name(child, join(name, key))
    return found


def parameters_by_name(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters. A tied one is under each of its names, as in a `state_dict`."""
    return _tensors_by_name(model, parameter_table)


def buffers_by_name(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the buffers, also those that a `state_dict` leaves out."""
    return _tensors_by_name(model, buffer_table)


def _tensors_by_name(model: nn.Module, table: Callable[[nn.Module], Any]) -> dict[str, torch.Tensor]:
    return {
        join(name, key): tensor
        for name, module in modules_by_name(model).items()
        for key, tensor in table(module).items()
        if tensor is not None
    }


def parameters_in(model: nn.Module) -> list[torch.Tensor]:
    """Return each parameter once. A model's own `parameters` may be overridden, to give groups or only some."""
    return [parameter for _, parameter in nn.Module.named_parameters(model)]


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether the tensor simply holds its values: not a shard or a wrapper, nor lazy, meta or quantized."""
    wraps = dispatches_itself(type(tensor)) or is_sharded(tensor)
    return not (wraps or nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized)
