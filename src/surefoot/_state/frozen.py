"""Tells the frozen parameters that hold state, such as an EMA codebook, from frozen weights.

The former are saved and restored as buffers are. The latter are read in the first steps and after a fault, and no more.
"""

import sys
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from surefoot._compat.module_tables import buffer_table, parameter_table
from surefoot._compat.sharding import is_sharded
from surefoot._state.checksums import checksums
from surefoot._tensors.scan import has_nan, nonfinite_among
from surefoot._tensors.trees import join

# Parameters up to this size, and up to this total, are copied without having been seen to change.
_SMALL_BYTES, _ALL_SMALL_BYTES = 2**18, 2**22
# More than this is a momentum encoder, which no batch reaches, and a copy of which may not fit.
_ALL_WRITTEN_BYTES = 2**26
# The saves before the first two steps. A guard makes one more when it is built.
_WATCHED_SAVES = 2, 3
#: The modules whose parameters a pass has written to, by id and key. All copies of a model's state share it.
_written: WeakValueDictionary[tuple[int, str], nn.Module] = WeakValueDictionary()


class Slot(NamedTuple):
    """Where a module holds a parameter, which it may replace."""

    path: str
    module: nn.Module
    key: str

    def frozen(self) -> Tensor | None:
        """Return the parameter, if it is frozen and simply holds its values."""
        table = parameter_table(self.module)
        parameter = table[self.key] if self.key in table else None  # noqa: SIM401
        if type(parameter) is not nn.Parameter or parameter.requires_grad or parameter.layout is not torch.strided:
            return None
        is_unusual = parameter.is_meta or parameter.is_quantized or parameter.is_nested
        return None if is_unusual or not parameter.untyped_storage().nbytes() else parameter

    def is_written(self) -> bool:
        return (id(self.module), self.key) in _written


class FrozenParameters:
    """A model's frozen parameters. Those of a sharded model are left to the code that moves them."""

    def __init__(self) -> None:
        self._slots: list[Slot] = []
        #: By module id and key, the parameters that have been seen trainable, as a GAN freezes each half in turn.
        self._trained: set[tuple[int, str]] = set()
        #: The checksums from before a pass that is being watched.
        self.before: list[tuple[Slot, int]] = []
        #: By name, whether a parameter was finite before the first steps.
        self._was_finite: dict[str, bool] = {}
        self.is_watching = True

    def find(self, modules: dict[str, nn.Module]) -> None:
        slots = [Slot(path, each, key) for path, each in modules.items() for key, _ in parameter_table(each).items()]
        trained = (slot for slot in slots if getattr(parameter_table(slot.module)[slot.key], "requires_grad", False))
        self._trained.update((id(slot.module), slot.key) for slot in trained)
        slots = [slot for slot in slots if (id(slot.module), slot.key) not in self._trained]
        self._slots = []
        if slots and not any(map(_has_shards, modules.values())):
            # One that is tied, or shares its memory with a buffer, is saved once.
            buffers = (buffer for module in modules.values() for buffer in buffer_table(module).values())
            seen = {id(b.untyped_storage()): b for b in buffers if type(b) is Tensor and b.layout is torch.strided}
            for slot, parameter in _held(slots):
                if id(parameter) not in seen and id(parameter.untyped_storage()) not in seen:
                    seen[id(parameter)] = parameter
                    self._slots.append(slot)

    def state(self) -> list[Slot]:
        """Return those that a pass has written to, and the small ones that are not named as a layer's weights are."""
        written = _smallest(filter(Slot.is_written, self._slots), _ALL_WRITTEN_BYTES, _ALL_WRITTEN_BYTES)
        others = (s for s in self._slots if not (s.is_written() or "weight" in s.key or "bias" in s.key))
        return written + _smallest(others, _SMALL_BYTES, _ALL_SMALL_BYTES)

    def to_save(self) -> list[Slot]:
        """Return the state, and until that is known also the other small ones."""
        return self.state() + (_smallest(self._slots, _SMALL_BYTES, _ALL_SMALL_BYTES) if self.is_watching else [])

    def before_pass(self, saves: int) -> None:
        """Call it with each save while `is_watching`. Syncs."""
        self.is_watching, self.before = saves <= max(_WATCHED_SAVES), []
        if saves in _WATCHED_SAVES:
            held = _held(slot for slot in self._slots if not slot.is_written())
            named = {join(slot.path, slot.key): parameter for slot, parameter in held}
            self._was_finite |= dict.fromkeys(named, True) | {name: False for name, _ in nonfinite_among(named.items())}
            held = [(slot, parameter) for slot, parameter in held if parameter.nbytes <= _ALL_WRITTEN_BYTES]
            self.before = [(slot, now) for (slot, _), now in zip(held, checksums(p for _, p in held), strict=True)]

    def after_pass(self) -> None:
        """Note those that have changed since `before_pass`. Syncs."""
        held = [(slot, before, parameter) for slot, before in self.before if (parameter := slot.frozen()) is not None]
        self.before = []
        for (slot, before, _), now in zip(held, checksums(parameter for *_, parameter in held), strict=True):
            if now != before:
                _written[id(slot.module), slot.key] = slot.module

    def with_new_nan(self, saved: set[str]) -> list[tuple[str, Tensor]]:
        """Return those that began finite and hold NaN now, but for the saved ones. Reads them all."""
        named = ((join(slot.path, slot.key), parameter) for slot, parameter in _held(self._slots))
        suspects = ((name, parameter) for name, parameter in named if self._was_finite.get(name) and name not in saved)
        return [(name, parameter) for name, parameter in nonfinite_among(suspects) if has_nan(parameter)]


def _has_shards(module: nn.Module) -> bool:
    """During a pass, FSDP2's parameters look like any others."""
    fsdp2 = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return isinstance(module, fsdp2) or any(map(is_sharded, parameter_table(module).values()))


def _held(slots: Iterable[Slot]) -> list[tuple[Slot, Tensor]]:
    return [(slot, parameter) for slot in slots if (parameter := slot.frozen()) is not None]


def _smallest(slots: Iterable[Slot], each: int, total: int) -> list[Slot]:
    found = []
    for slot, parameter in sorted(_held(slots), key=lambda pair: pair[1].nbytes):
        if parameter.nbytes > each or (total := total - parameter.nbytes) < 0:
            break
        found.append(slot)
    return found
