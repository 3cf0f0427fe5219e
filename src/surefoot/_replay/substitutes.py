"""Lets a replay read other values for its parameters, without a second copy of the model."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

# The latest are kept, since a recurrent layer reads its weights at every time step.
_CACHED_BYTES = 2**19


class Substitutes:
    """Computes a parameter's other values each time that an operation reads it, in the backward pass too."""

    def __init__(self) -> None:
        self._parts: dict[UntypedStorage, list[tuple[Tensor, Callable[[], Tensor]]]] = defaultdict(list)
        self._cached: dict[UntypedStorage, UntypedStorage] = {}

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, part: Tensor, compute: Callable[[], Tensor]) -> None:
        self._parts[part.untyped_storage()].append((part.detach(), compute))

    def storage_for(self, storage: UntypedStorage) -> UntypedStorage:
        """Return a copy with the other values in it, or the storage itself if it has none."""
        if storage not in self._parts:
            return storage
        if storage not in self._cached:
            while sum(map(UntypedStorage.nbytes, self._cached)) > _CACHED_BYTES:
                del self._cached[next(iter(self._cached))]
            copy = storage.clone()
            with torch.no_grad():
                for part, compute in self._parts[storage]:
                    on_storage(part, copy).copy_(compute(), non_blocking=part.is_cuda)
            self._cached[storage] = copy
        return self._cached[storage]


def on_storage(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    """Return the same window on another storage."""
    return tensor.new_empty(0).set_(storage, int(tensor.storage_offset()), tensor.shape, tensor.stride())
