"""Which trail each bad value in memory belongs to.

Stains are kept by storage, so that they show through every view, and weakly, so that they keep no tensor
alive. A stain speaks only for the values that are bad when it is read, so nothing need ever be wiped.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from surefoot._diagnosis.origins import Trail

#: A trail and the elements that are its own; None for all the bad ones.
Share = tuple[Trail, Tensor | None]

_MAX_TRAILS = 256


def bad_elements(tensor: Tensor) -> Tensor:
    """Return where a tensor is NaN or infinite."""
    if tensor.dtype.itemsize == 1:
        tensor = tensor.float()
    return (tensor * 0).bool()  # several times faster than isfinite


@dataclass
class _Stain:
    #: The first is None if values were bad before any traced operation wrote to the storage.
    trails: list[Trail | None]
    #: An index into `trails` for each element of the storage. Most stains have one trail, and need none.
    owners: Tensor | None = None

    def window(self, tensor: Tensor) -> Tensor | None:
        """Return the owners of a tensor's elements, also where it views complex numbers as real ones."""
        if self.owners is None:
            return None
        owners, size = self.owners, _capacity(tensor)
        if size != len(owners):
            owners = owners[torch.arange(size, device=owners.device) * len(owners) // size]
        return owners.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def number(self, trail: Trail) -> int:
        for number, known in enumerate(self.trails):
            if known and known.origin.identity == trail.origin.identity:
                self.trails[number] = known.join(trail)
                return number
        if len(self.trails) < _MAX_TRAILS:
            self.trails.append(trail)
        return len(self.trails) - 1


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


class Stains:
    """The trails of the bad values in dense tensors."""

    def __init__(self) -> None:
        self._stains: WeakKeyDictionary[torch.UntypedStorage, _Stain] = WeakKeyDictionary()

    def read(self, tensor: Tensor) -> list[tuple[Trail | None, Tensor | None]]:
        """Return the shares of a tensor that has bad values. A trail is None where they predate the trace."""
        stain = self._stains.get(tensor.untyped_storage())
        if stain is None or (owners := stain.window(tensor)) is None:
            return [(stain.trails[0] if stain else None, None)]
        return [(stain.trails[number], owners == number) for number in owners.unique().tolist()]

    def write(self, tensor: Tensor, shares: list[Share]) -> None:
        """Record whose the bad values in a tensor are, leaving the rest of its storage as it was."""
        storage, capacity = tensor.untyped_storage(), _capacity(tensor)
        if tensor.numel() >= capacity:
            stain = self._stains[storage] = _Stain([shares[0][0]])
            shares = shares[1:]
        else:
            stain = self._stains.setdefault(storage, _Stain([None]))
        if not shares:
            return
        whole = tensor.as_strided((capacity,), (1,), 0)
        known = stain.window(whole)
        stain.owners = torch.zeros_like(whole, dtype=torch.uint8) if known is None else known
        for trail, elements in shares:
            owners = stain.owners.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            if elements is None:
                owners.fill_(stain.number(trail))
            else:
                owners.masked_fill_(elements, stain.number(trail))
