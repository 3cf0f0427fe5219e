"""A copy of a model's buffers, from which a forward pass can be undone."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from surefoot._tensors.layouts import local, real_values
from surefoot._tensors.scan import Total, add, as_total, has_nan, is_finite, square_sum
from surefoot._tensors.trees import join


class _Slot(NamedTuple):
    path: str
    owner: dict[str, Tensor | None]
    name: str
    buffer: Tensor

    @property
    def full_name(self) -> str:
        return join(self.path, self.name)


class SavedBuffers:
    """Copies a model's buffers and puts them back, also where one was replaced or resized.

    Every buffer is copied each time, because BatchNorm writes its statistics without marking them changed.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._find_owners()
        self._slots: list[_Slot] = []
        self._copies: list[Tensor] = []
        self._unset: list[tuple[dict[str, Tensor | None], str]] = []
        #: Indices of slots by device and type, since a batched copy needs them alike.
        self._groups: list[list[int]] = []
        self._signature: list[object] = []
        self._suspect: set[int] | None = None
        #: By name, whether a buffer held NaN when it was first seen, so that it may.
        self._born_with_nan: dict[str, bool] = {}
        self._lazy: list[str] = []

    def _find_owners(self) -> None:
        modules = list(self._model.named_modules())
        self._owners = [(path, module._buffers) for path, module in modules if module._buffers]
        self._child_tables = [module._modules for _, module in modules if module._modules]
        self._buffer_tables = [module._buffers for _, module in modules]
        self._structure = self._read_structure()

    def _read_structure(self) -> list[object]:
        """Return what changes when a module or a buffer is added, at a tenth of the cost of a walk."""
        children = [child for table in self._child_tables for child in table.values()]
        return [sum(map(len, self._buffer_tables)), *map(id, children)]

    def save(self) -> None:
        """Copy the buffers as they are now, reusing the last copy's memory. Does not sync."""
        if self._read_structure() != self._structure:
            self._find_owners()
        if not (self._owners or self._slots):
            return
        self._slots, self._unset, self._lazy = [], [], []
        for path, owner in self._owners:
            for name, buffer in owner.items():
                if buffer is None:
                    self._unset.append((owner, name))
                elif nn.parameter.is_lazy(buffer):
                    self._lazy.append(path)
                else:
                    self._slots.append(_Slot(path, owner, name, buffer))
        live = [local(slot.buffer) for slot in self._slots]
        signature: list[object] = [(t.shape, t.dtype, t.device, t.layout) for t in live]
        with torch.no_grad():
            if signature != self._signature:
                self._allocate(live, signature)
                return
            for group in self._groups:
                torch._foreach_copy_([self._copies[i] for i in group], [live[i] for i in group])

    def _allocate(self, live: list[Tensor], signature: list[object]) -> None:
        with torch.inference_mode(False):
            self._copies = [tensor.detach().clone() for tensor in live]
        self._signature = signature
        self._suspect = None
        groups: dict[object, list[int]] = {}
        for index, tensor in enumerate(live):
            groups.setdefault((tensor.device, tensor.dtype, tensor.layout), []).append(index)
        self._groups = list(groups.values())

    def restore(self, *, spoilt_only: bool = False) -> None:
        """Put back the buffers that `save` saw."""
        spoilt = dict(self.spoilt()) if spoilt_only else None
        for owner, name in self._unset if spoilt is None else ():
            owner[name] = None
        for module in map(self._model.get_submodule, self._lazy):
            if hasattr(module, "reset_running_stats"):  # a lazy norm layer had no statistics to copy
                module.reset_running_stats()  # type: ignore[operator]
        for slot, saved in zip(self._slots, self._copies, strict=True):
            if spoilt is None or slot.full_name in spoilt:
                slot.owner[slot.name] = slot.buffer
                overwrite(slot.buffer, saved)

    def suspicion(self) -> Total:
        """Return a total that is finite if no buffer has been spoilt since `save`. Does not sync.

        A buffer that is always suspect, such as a mask, gets a closer look that stays on the device.
        Finding out which those are syncs, once.
        """
        if not self._slots:
            return 0.0
        if self._suspect is None:
            self._suspect = self._find_suspects()
        usual: list[Tensor] = []
        pairs: dict[torch.device, list[Tensor]] = {}
        for index, slot in enumerate(self._slots):
            if (buffer := slot.owner.get(slot.name)) is None:
                continue
            if index not in self._suspect:
                usual.append(buffer)
            elif buffer.numel():
                pairs.setdefault(buffer.device, []).extend(map(real_values, (self._copies[index], buffer)))
        return add([square_sum(usual), *map(_infinite_if_spoilt, pairs.values())])

    def _find_suspects(self) -> set[int]:
        suspects = set()
        all_usual = math.isfinite(square_sum(self._copies))
        for index, (slot, saved) in enumerate(zip(self._slots, self._copies, strict=True)):
            suspect = not (all_usual or math.isfinite(square_sum([saved])))
            nan = suspect and has_nan(saved)
            if (self._born_with_nan.setdefault(slot.full_name, nan) or not nan) and suspect:
                suspects.add(index)
        return suspects

    def damaged(self) -> list[tuple[str, Tensor]]:
        """Return the buffers that had gained a NaN before `save`. An infinity may have been set on purpose."""
        return [
            (slot.full_name, saved)
            for slot, saved in zip(self._slots, self._copies, strict=True)
            if self._born_with_nan.get(slot.full_name) is False and has_nan(saved)
        ]

    def spoilt(self) -> list[tuple[str, Tensor]]:
        """Return the buffers that were finite when saved and no longer are."""
        self._suspect = None
        return [
            (slot.full_name, buffer)
            for slot, saved in zip(self._slots, self._copies, strict=True)
            if (buffer := slot.owner.get(slot.name)) is not None and not is_finite(buffer) and is_finite(saved)
        ]


def overwrite(tensor: Tensor, saved: Tensor) -> None:
    """Give a tensor, or this rank's shard of it, saved values, without autograd noticing."""
    target = local(tensor)
    if target.shape != saved.shape or target.layout is not torch.strided:
        target.data = saved.to(target.device, copy=True)
    elif 0 not in target.stride() or not torch.equal(target, saved.to(target.device)):  # expanded ones refuse writes
        with torch.inference_mode(target.is_inference()):
            target.data.copy_(saved)


def _infinite_if_spoilt(pairs: list[Tensor]) -> Total:
    """Take buffers as they were and as they are, in turn, on one device."""
    finite = torch.stack(torch._foreach_norm(pairs, math.inf)).isfinite()
    return as_total(torch.where((finite[::2] & ~finite[1::2]).any(), math.inf, 0.0))
