"""The samples that are likely to be bad, from what can be read without running the step."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot._compat.dispatch import is_dense
from surefoot._compat.saved_tensors import gradients_near, saved_near
from surefoot._diagnosis.batch_dim import Layout
from surefoot._failures import ignoring_failures
from surefoot._records import Diagnosis
from surefoot._tensors.scan import has_nan, is_finite
from surefoot._tensors.trees import parse_batch

_ACTIVATIONS_READ, _GRADIENTS_READ = 8, 3
_MAX_KNOWN_ROWS = 100_000

#: An entry's path, and whether it holds NaN. An infinity is more often there on purpose.
InputKey = tuple[str, bool]


class Samples:
    """The tensors of a batch, sample by sample."""

    def __init__(self, inputs: Any, layout: Layout) -> None:
        #: By path, a tensor with the samples first, or one tensor for each sample.
        self.stacked: dict[str, Tensor] = {}
        self._listed: dict[str, dict[int, Tensor]] = defaultdict(dict)
        self.size = layout.size
        for path, value, axis, sample in layout.entries(parse_batch(inputs)):
            if isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
                value = torch.from_numpy(value.copy())
            if not (isinstance(value, Tensor) and is_dense(value) and value.numel()):
                continue
            if axis is not None:
                self.stacked[path] = value.detach().movedim(axis, 0)
            elif sample is not None:
                self._listed[".".join(key for key in path.split(".") if key != str(sample))][sample] = value.detach()

    @cached_property
    def nonfinite(self) -> dict[InputKey, set[int]]:
        """The samples that arrived with a value that is not finite."""
        found: dict[InputKey, set[int]] = defaultdict(set)
        for path, tensor in self.stacked.items():
            if not is_finite(tensor):
                found[path, has_nan(tensor)] = _nonfinite_rows(tensor, self.size)
        for path, tensors in self._listed.items():
            for sample, tensor in tensors.items():
                if not is_finite(tensor):
                    found[path, has_nan(tensor)].add(sample)
        return dict(found)

    @cached_property
    def signatures(self) -> list[Hashable]:
        """For each sample, a number that the same row has in another batch, however long its padding is."""
        if self._listed:
            tensors = max(self._listed.values(), key=lambda each: sum(map(Tensor.numel, each.values())))
            return [_signatures(tensors[i][None])[0] if i in tensors else None for i in range(self.size)]
        return _signatures(max(self.stacked.values(), key=Tensor.numel)) if self.stacked else [None] * self.size


class Memory:
    """What the earlier bad batches of a run have shown."""

    def __init__(self) -> None:
        #: The rows that have been dropped, by their signatures, each with its diagnosis if it was traced alone.
        self.rows: dict[Hashable, Diagnosis | None] = {}
        #: Whether every sample that was not finite in an entry has turned out to fail.
        self.inputs: dict[InputKey, bool] = {}
        #: In how many passes the samples that were not finite near the loss all failed. Negative once one has not.
        self.right_near_loss: float = 0
        #: The layout that a trace has chosen, by the paths and axes of a batch: whether it is the likeliest one.
        self.layouts: dict[Hashable, bool] = {}
        #: The entries that are not to be divided, by the same and the batch size.
        self.constants: dict[Hashable, frozenset[str]] = {}

    def note_rows(self, signatures: list[Hashable], diagnosis: Diagnosis | None) -> None:
        if len(self.rows) < _MAX_KNOWN_ROWS:
            self.rows |= {each: diagnosis or self.rows.get(each) for each in signatures if each is not None}

    def known_among(self, samples: Samples) -> set[int]:
        return {i for i, signature in enumerate(samples.signatures) if signature in self.rows} if self.rows else set()


def nonfinite_near(loss: Tensor, size: int, *, with_gradients: bool) -> set[int]:
    """Return the samples that are not finite in the last activation, or first gradient, that tells some from others."""

    def has_samples(shape: Sequence[int]) -> bool:
        return len(shape) > 0 and shape[0] % size == 0 and 0 not in shape

    def tensors() -> Iterator[Tensor]:
        saved = (t for t in saved_near(loss) if is_dense(t) and t.is_floating_point() and has_samples(t.shape))
        yield from islice(saved, _ACTIVATIONS_READ)
        yield from gradients_near(loss, has_samples, _GRADIENTS_READ) if with_gradients else ()

    with ignoring_failures():
        for tensor in tensors():
            if not is_finite(tensor) and len(found := _nonfinite_rows(tensor.detach(), size)) < size:
                return found
    return set()


def _nonfinite_rows(tensor: Tensor, size: int) -> set[int]:
    rows = tensor.reshape(size, -1)
    rows = rows.abs() if rows.is_complex() else rows
    return set((~(rows.amax(1).isfinite() & rows.amin(1).isfinite())).nonzero().flatten().tolist())


def _signatures(tensor: Tensor) -> list[Hashable]:
    rows = tensor.reshape(len(tensor), -1).cpu().real.double().nan_to_num(0.5, 0.25, 0.125)
    return [f"{total:.9g}" for total in (rows.diff().abs().sum(1) + rows[:, 0]).tolist()]
