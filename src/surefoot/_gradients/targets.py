"""A tensor under check, seen as a flat row of real numbers."""

import math
from typing import NamedTuple

import numpy as np
import torch


class Direction(NamedTuple):
    """How far each of a run of entries, from `start` on, moves for a step of one."""

    start: int
    weights: torch.Tensor

    @property
    def stop(self) -> int:
        return self.start + len(self.weights)

    def split(self, count: int) -> list["Direction"]:
        """Return at most `count` consecutive runs, which share these weights."""
        length = math.ceil(len(self.weights) / count)
        offsets = range(0, len(self.weights), length)
        return [Direction(self.start + i, self.weights[i : i + length]) for i in offsets]


class Target:
    """The working copy of a parameter or an input.

    A complex entry counts as two real ones, and a sparse tensor's entries are those that it stores.
    """

    def __init__(self, name: str, source: torch.Tensor, working: torch.Tensor) -> None:
        self.name, self.source, self.working = name, source, working
        self._values = working.detach().values() if working.is_sparse else working.detach()
        self._real = _as_real(self._values)
        self.size = self._real.numel()
        self.dtype, self.device = self._real.dtype, working.device
        #: The size of the values, to which steps are proportioned. Zeros say nothing about it.
        self.scale = max(root_mean_square(self._real) or 0.1, 1e-3)
        #: Entries whose gradient is withheld by design.
        self.exempt = range(0)
        self.set_gradient(None)

    def set_gradient(self, gradient: torch.Tensor | None) -> None:
        """Record what the backward pass gave, as a dense tensor."""
        self.has_gradient = gradient is not None
        if gradient is None:
            self.gradient = self._real.new_zeros(()).expand(self.size)
        else:
            stored = gradient[tuple(self.working.indices())] if self.working.is_sparse else gradient
            self.gradient = _as_real(stored.detach().resolve_conj()).reshape(-1)
        self.typical_gradient = root_mean_square(self.gradient) if self.has_gradient else 0.0

    def exempt_row(self, row: int) -> None:
        """Leave a row of a table out of the check."""
        rows = len(self._real)
        self.exempt = range(row % rows * self.size // rows, (row % rows + 1) * self.size // rows)

    def slope(self, direction: Direction) -> float:
        """Return the derivative along a direction, according to the backward pass."""
        part = self.gradient[direction.start : direction.stop]
        wide = torch.promote_types(self.dtype, torch.float32)
        return float(part.to(wide) @ direction.weights.to(wide))

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Return a copy of a run of entries."""
        return self._real.reshape(-1)[start:stop].clone()

    def write(self, start: int, values: torch.Tensor) -> None:
        stop = start + len(values)
        if self._real.is_contiguous():
            self._real.view(-1)[start:stop] = values
        else:  # the strides are kept, since a kernel's mistake may depend on them
            self._real.put_(torch.arange(start, stop, device=self.device), values)

    @property
    def longest_step(self) -> float:
        """The step beyond which the loss is no longer that of the same model."""
        return max(self.scale, 0.1) / 2

    def entry(self, position: int) -> Direction:
        """Return the direction that moves one entry."""
        return Direction(position, self._real.new_ones(1))

    def random_direction(self, generator: torch.Generator) -> Direction:
        """Return weights between 1/2 and 1 in size: none hides its entry, and no two errors cancel."""
        weights = torch.empty(self.size, dtype=torch.float32).uniform_(-0.5, 0.5, generator=generator)
        weights += torch.full_like(weights, 0.5).copysign_(weights)
        weights[self.exempt.start : self.exempt.stop] = 0
        return Direction(0, weights.to(self.device, self.dtype))

    def parts(self, position: int) -> range:
        """Return the positions that make up an entry: its own, or a complex number's two."""
        width = 2 if self.working.is_complex() else 1
        return range(position - position % width, position - position % width + width)

    def look_up(self, position: int) -> tuple[tuple[int, ...], float | complex]:
        """Return the index and the value of a position's entry."""
        index = tuple(int(i) for i in np.unravel_index(position, self._real.shape))[: self._values.ndim]
        value = self._values[index].item()
        if self.working.is_sparse:
            index = (*self.working.indices()[:, index[0]].tolist(), *index[1:])
        return index, value


def root_mean_square(values: torch.Tensor) -> float:
    """Return the size of the finite entries that are not zero, or 0 if there are none."""
    values = values.nan_to_num(0.0, 0.0, 0.0).to(torch.promote_types(values.dtype, torch.float32))
    count = int(values.count_nonzero())
    if not count:
        return 0.0
    largest = float(values.abs_().max())  # divided out, so that the squares neither overflow nor vanish
    return largest * float(values.div_(largest).norm()) / math.sqrt(count)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
