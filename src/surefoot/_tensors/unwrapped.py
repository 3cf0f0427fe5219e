"""A model's parts under the names they have without `torch.compile`, DDP and other wrappers."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from surefoot._tensors.trees import join

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def as_module(model: Models) -> nn.Module:
    """Return a module as it is, and a list or dict of them as one."""
    if isinstance(model, nn.Module):
        return model
    members = model.values() if isinstance(model, Mapping) else model if isinstance(model, Sequence) else ()
    if not members or not all(isinstance(member, nn.Module) for member in members):
        raise TypeError(f"model must be a torch.nn.Module, or a list or dict of them, not {type(model).__name__}")
    return nn.ModuleDict(model) if isinstance(model, Mapping) else nn.ModuleList(model)


def modules_by_name(module: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """Return the module and those inside it, without wrappers. A shared one is under each of its names."""
    children = {key: child for key, child in module._modules.items() if child is not None}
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
    return {
        join(name, key): parameter
        for name, module in modules_by_name(model).items()
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    }


def buffers_by_name(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the buffers, also those that a `state_dict` leaves out."""
    return {
        join(name, key): buffer
        for name, module in modules_by_name(model).items()
        for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    }


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether the tensor simply holds its values: not a wrapper such as DTensor, lazy, meta or quantized."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (wraps or nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized)
