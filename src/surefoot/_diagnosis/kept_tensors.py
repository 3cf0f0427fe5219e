"""The tensors that modules keep outside their parameters and buffers: constants, or a state such as `self.hidden`."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from surefoot._compat.interception import version
from surefoot._tensors.trees import join

# A state has a tensor or two for each layer. A longer container is a replay buffer or a log.
_MAX_ITEMS, _MAX_DEPTH = 256, 2
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


@dataclass(frozen=True, eq=False)
class Attribute:
    """A tensor that a module's attribute held, alone or in a container, when this was made."""

    name: str
    tensor: Tensor
    _owner: nn.Module
    _key: str
    _version: int

    @property
    def has_changed(self) -> bool:
        """Whether it has been replaced or written to since."""
        is_held = any(tensor is self.tensor for _, tensor in _tensors("", vars(self._owner).get(self._key)))
        return not is_held or version(self.tensor) != self._version

    def replaced_by(self, tensor: Tensor) -> "Attribute":
        """Put another tensor in its place, in a copy of its container."""
        attributes = vars(self._owner)
        attributes[self._key] = _replaced(attributes[self._key], self.tensor, tensor)
        return Attribute(self.name, tensor, self._owner, self._key, version(tensor))


def tensor_attributes(model: nn.Module, prefix: str = "") -> Iterator[Attribute]:
    registered = set(map(id, nn.Module.buffers(model)))
    for path, module in model.named_modules(prefix=prefix):
        for key, value in vars(module).items():
            for name, tensor in () if key in _OF_EVERY_MODULE else _tensors(join(path, key), value):
                if id(tensor) not in registered and not isinstance(tensor, nn.Parameter):
                    yield Attribute(name, tensor, module, key, version(tensor))


def _tensors(name: str, value: Any, depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif depth and isinstance(value, (tuple, list, dict)) and len(value) <= _MAX_ITEMS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(f"{name}[{key!r}]", item, depth - 1)


def _replaced(value: Any, old: Tensor, new: Tensor) -> Any:
    if value is old or not any(tensor is old for _, tensor in _tensors("", value)):
        return new if value is old else value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(_replaced(item, old, new) for item in value)
    other = copy(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        other[key] = _replaced(item, old, new)
    return other
