"""Finds the large tensors of a batch, and lets an experiment run on them at a size of 1."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from surefoot._checks.history import Batch
from surefoot._checks.wording import listed
from surefoot._compat.dispatch import is_dense
from surefoot._records.input_names import input_name
from surefoot._tensors.scan import read
from surefoot._tensors.trees import copy_batch, parse_batch

#: Standardised data has a size of 1, and pixels from 0 to 255 about 100.
LARGE = 30.0
FIX = "Standardise the inputs and the targets: subtract the training set's mean, and divide by its standard deviation."


@dataclass(frozen=True)
class Rescaled:
    """Divides tensors by their sizes. Unlike standardising, that keeps each sign and each zero."""

    sizes: tuple[tuple[str, float], ...]
    inputs: Any = field(compare=False, repr=False)

    @classmethod
    def of(cls, batch: Batch | None) -> "Rescaled | None":
        """Return None if no tensor of the batch is large. Syncs."""
        inputs = batch.recording.inputs if batch and batch.recording else None
        tensors = {path: leaf for path, leaf in parse_batch(inputs).leaves() if _is_data(leaf)}
        sizes = zip(tensors, read([_size(tensor) for tensor in tensors.values()]), strict=True)
        large = tuple((path, size) for path, size in sizes if LARGE <= size < math.inf)
        return cls(large, inputs) if large else None

    def __call__(self, inputs: Any) -> Any:
        sizes = dict(self.sizes)
        return copy_batch(inputs, lambda path, x: x.detach() / sizes[path] if path in sizes else x.detach().clone())

    @property
    def largest(self) -> float:
        return max(size for _, size in self.sizes)

    def __str__(self) -> str:
        named = ((input_name(self.inputs, path), size) for path, size in self.sizes)
        parts = [f"{size:,.0f} in {f'its entry `{name}`' if name else 'it'}" for name, size in named]
        return f"The batch is not scaled: its values have a typical size of {listed(parts)}."


def _is_data(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and is_dense(leaf) and leaf.numel() > 1


def _size(tensor: Tensor) -> Tensor:
    """Return the root mean square of the middle row, which one bad row does not move. A mask counts as infinite."""
    rows = tensor.detach().reshape(len(tensor), -1)
    size = torch.linalg.vector_norm(rows, dim=1, dtype=torch.promote_types(rows.dtype, torch.float32)).median()
    is_mask = ((rows == 0) | (rows == rows.min())).all() & (rows.min() < 0)
    return (size / math.sqrt(rows.shape[1])).masked_fill(is_mask, math.inf)
