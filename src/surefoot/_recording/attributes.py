"""Tells a module's constant tensors, such as a mask, from state that it carries outside its buffers."""

import weakref
from collections.abc import Iterator

from torch import Tensor, nn

from surefoot._compat.interception import version
from surefoot._recording.arguments import arrays_in

_first_seen: weakref.WeakKeyDictionary[nn.Module, dict[int, tuple[weakref.ref[Tensor], int]]] = (
    weakref.WeakKeyDictionary()
)


def _attributes(outermost: nn.Module) -> Iterator[tuple[str, Tensor]]:
    buffers = set(map(id, outermost.buffers()))
    for module in outermost.modules():
        for name, attribute in vars(module).items():
            for array in arrays_in(attribute, depth=0):
                if type(array) is Tensor and id(array) not in buffers:
                    yield f"{type(module).__name__}.{name}", array


def note_attributes(module: nn.Module) -> None:
    """Note the tensors in a module's attributes, if this is its first call."""
    if module not in _first_seen:
        _first_seen[module] = {id(t): (weakref.ref(t), version(t)) for _, t in _attributes(module)}


def changed_attributes(module: nn.Module) -> Iterator[str]:
    """Yield the names of the attributes whose tensors are not those of the module's first call."""
    for name, tensor in _attributes(module):
        first = _first_seen.get(module, {}).get(id(tensor))
        if first is None or first[0]() is not tensor or first[1] != version(tensor):
            yield name
