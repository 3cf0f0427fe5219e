"""A copy of a model's buffers, from which a forward pass can be undone."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from surefoot._tensors.layouts import local, real_values
from surefoot._tensors.scan import Total, add, as_total, is_finite, square_sum
from surefoot._tensors.trees import join


class _Slot(NamedTuple):
    path: str
    owner: dict[str, Tensor | None]
    name: str
    buffer: Tensor


class SavedBuffers:
    """Copies the buffers of some modules and puts them back, also where one was replaced or resized.

    Every buffer is copied each time, because BatchNorm writes its statistics without marking them changed.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._owners = [
            (path, child._buffers) for module in modules for path, child in module.named_modules() if child._buffers
        ]
        self._slots: list[_Slot] = []
        self._copies: list[Tensor] = []
        self._unset: list[tuple[dict[str, Tensor | None], str]] = []
        #: Indices of slots by device and type, since a batched copy needs them alike.
        self._groups: list[list[int]] = []
        self._signature: list[object] = []
        self._suspect: set[int] | None = None

    def save(self) -> None:
        """Copy the buffers as they are now, reusing the last copy's memory. Does not sync."""
        if not self._owners:
            return
        self._slots, self._unset = [], []
        for path, owner in self._owners:
            for name, buffer in owner.items():
                if buffer is None:
                    self._unset.append((owner, name))
                elif not nn.parameter.is_lazy(buffer):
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
        for slot, saved in zip(self._slots, self._copies, strict=True):
            if spoilt is None or join(slot.path, slot.name) in spoilt:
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
            self._suspect = _suspects(self._copies)
        usual: list[Tensor] = []
        totals: list[Total] = []
        for index, slot in enumerate(self._slots):
            if (buffer := slot.owner.get(slot.name)) is None:
                continue
            if index not in self._suspect:
                usual.append(buffer)
            elif buffer.numel():
                totals.append(_infinite_if_spoilt(self._copies[index], buffer))
        return add([square_sum(usual), *totals])

    def spoilt(self) -> list[tuple[str, Tensor]]:
        """Return the buffers that were finite when saved and no longer are."""
        self._suspect = None
        return [
            (join(slot.path, slot.name), buffer)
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


def _suspects(tensors: list[Tensor]) -> set[int]:
    if math.isfinite(square_sum(tensors)):
        return set()
    return {index for index, tensor in enumerate(tensors) if not math.isfinite(square_sum([tensor]))}


def _infinite_if_spoilt(before: Tensor, after: Tensor) -> Total:
    was, now = (torch.stack(real_values(tensor).aminmax()).isfinite().all() for tensor in (before, after))
    return as_total(torch.where(was & ~now, math.inf, 0.0))
