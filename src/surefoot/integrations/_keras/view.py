"""A Keras model as the guard expects a module to be. To torch it has no children, and no buffers."""

from collections.abc import Callable, Collection
from typing import Any

from keras.layers import TorchModuleWrapper
from torch import Tensor, nn

from surefoot._compat import keras as compat
from surefoot._compat.module_tables import buffer_table, child_table, parameter_table
from surefoot._replay import ReplayRefused


class ModelView(nn.Module):
    """Has the layers as its children, and their statistics and seeds as buffers that share their memory."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        #: The state of each seed generator.
        self.seeds: list[Tensor] = []
        self._has_global_seed = False
        self._names: set[str] = set()
        for layer in reversed(compat.layers_of(model)):  # a module that two hold is named for the first
            name = _unique(layer.name, child_table(self))
            child_table(self)[name] = layer
            if not isinstance(layer, TorchModuleWrapper):  # whose tensors are where torch looks for them
                self._add_variables(name, layer)
        self.find_global_seed()

    def forward(self, batch: Any, train_step: Callable[[Any], object]) -> None:
        """A replay calls it, and may have put it in evaluation mode."""
        if not self.training:
            raise ReplayRefused("a Keras model takes its mode from its train_step")
        train_step(batch)

    def _add_variables(self, name: str, layer: Any) -> None:
        state = set(map(id, compat.state_variables(layer)))
        for variable in compat.own_variables(layer):
            key = _unique(f"{name}/{variable.name}", self._names)
            self._names.add(key)
            if id(variable) not in state or variable.trainable:
                parameter_table(self)[key] = variable.value
            elif variable.value.is_floating_point() or not variable.ndim:  # not a quantized weight
                buffer_table(self)[key] = variable.value.detach()
        for variable in compat.seed_states(layer):
            self._add_seed(f"{name}/seed", variable)

    def find_global_seed(self) -> None:
        if not self._has_global_seed and (variable := compat.global_seed_state()) is not None:
            self._has_global_seed = True
            self._add_seed("global_seed", variable)

    def _add_seed(self, name: str, variable: Any) -> None:
        self.seeds.append(variable.value.detach())
        buffer_table(self)[_unique(name, buffer_table(self))] = self.seeds[-1]


def _unique(name: str, taken: Collection[str]) -> str:
    name = name.replace(".", "_")
    return f"{name}_{len(taken)}" if name in taken else name
