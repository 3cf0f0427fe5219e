"""Lends a module other attributes for a while, so that its own are never written to."""

from collections.abc import Callable
from typing import Any

from torch import jit, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm


class ModuleState:
    """One module's attributes, parameters and buffers, as they were at construction."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._attributes = vars(module)
        # A scripted module keeps its tensors in C++, behind objects that only look like dicts.
        stores = (module._parameters, module._buffers) if isinstance(module, jit.ScriptModule) else ()
        self._scripted = [(store, name, tensor) for store in stores for name, tensor in store.items()]

    def lend(self, copy: Callable[[Any], Any]) -> None:
        """Give the module `copy(value)` in place of each value that it had."""
        self._install({name: copy(value) for name, value in self._attributes.items()}, copy)

    def restore(self) -> None:
        """Give the module back the very objects that it had."""
        self._install(self._attributes, lambda tensor: tensor)

    def _install(self, attributes: dict[str, Any], copy: Callable[[Any], Any]) -> None:
        object.__setattr__(self.module, "__dict__", attributes)
        for store, name, tensor in self._scripted:
            store[name] = copy(tensor)


def stop_power_iteration(module: nn.Module) -> None:
    """Hold the singular vectors of a spectral norm still, as its gradient takes them to be."""
    hooks = module._forward_pre_hooks.values()
    parametrization = getattr(parametrizations, "_SpectralNorm", ())
    if isinstance(module, parametrization) or any(isinstance(hook, SpectralNorm) for hook in hooks):
        module.training = False
