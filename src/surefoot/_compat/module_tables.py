"""The tables in which a module keeps its tensors and children. Reading them is ten times as fast as a walk."""

from typing import Any

from torch import nn


def buffer_table(module: nn.Module) -> Any:
    """Return the live table. A scripted module's has only `in`, `len`, `items`, `keys`, `values` and indexing."""
    return module._buffers


def parameter_table(module: nn.Module) -> Any:
    """Return the live table, in which a parameter may be None."""
    return module._parameters


def child_table(module: nn.Module) -> Any:
    """Return the live table, in which a child may be None or appear twice."""
    return module._modules


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """Return whether a buffer is part of the module's `state_dict`."""
    return buffer_name not in getattr(module, "_non_persistent_buffers_set", ())


def without_fabric(module: nn.Module) -> nn.Module:
    """Return what Lightning Fabric's wrapper calls, which may be DDP, or else the module itself."""
    return getattr(module, "_forward_module", module)
