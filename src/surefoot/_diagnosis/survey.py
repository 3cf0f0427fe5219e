"""Finds which tensors of a pass are not finite, without a sync for each operation."""

import math
import traceback
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from surefoot._compat.dispatch import Call, OpDispatchMode, is_dense
from surefoot._compat.graph import accumulating_leaf
from surefoot._diagnosis.provenance import allocates
from surefoot._replay import Observer
from surefoot._tensors.layouts import REDUCIBLE
from surefoot._tensors.scan import is_finite, largest_magnitude
from surefoot._tensors.transfers import to_lists

#: For each operation, its name and whether each of its `measurable` inputs and outputs was finite.
Findings = list[tuple[str, tuple[bool, ...]]]


def is_surveyed(call: Call) -> bool:
    """Return False where there is nothing new to see, or nothing yet, or only what the memory held before."""
    if call.op.is_view:
        return accumulating_leaf() is not None
    return not (call.op.is_collective or allocates(call.op.name))


def measurable(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.dtype in REDUCIBLE and is_dense(tensor) and tensor.numel()]


class Survey(Observer):
    """Watches one replay, and reads all that it has measured at the end."""

    reads_gradients = True

    def __init__(self) -> None:
        self._operations: list[tuple[str, int]] = []
        self._magnitudes: list[Tensor] = []
        self._error: Hashable = None
        self._is_reading = False
        self.findings: Findings = []

    @property
    def pattern(self) -> Hashable:
        """Equal for two passes, on any samples, in which the same operations had non-finite values."""
        return self._error, *(finding for finding in self.findings if not all(finding[1]))

    @contextmanager
    def watching(self, inputs: Any) -> Iterator[None]:
        # A trace runs the backward pass on one thread, and the operations must come in the same order.
        with torch.autograd.set_multithreading_enabled(False), OpDispatchMode(self._handle):
            yield

    def observe_loss(self, loss: Tensor) -> bool:
        self._is_reading = True
        try:
            return is_finite(loss)
        finally:
            self._is_reading = False

    def observe_error(self, error: Exception) -> bool:
        self._error = type(error), *(line for _, line in traceback.walk_tb(error.__traceback__))
        return True

    def conclude(self) -> None:
        flags = (math.isfinite(value) for (value,) in to_lists(self._magnitudes))
        self.findings = [(name, tuple(islice(flags, count))) for name, count in self._operations]

    def _handle(self, call: Call) -> Any:
        if self._is_reading or not is_surveyed(call):
            return call.run()
        magnitudes = list(map(largest_magnitude, measurable(call.inputs())))
        result = call.run()
        magnitudes += map(largest_magnitude, measurable(call.outputs(result)))
        self._operations.append((call.op.name, len(magnitudes)))
        self._magnitudes += magnitudes
        return result
