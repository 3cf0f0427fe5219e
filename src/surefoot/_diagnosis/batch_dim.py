"""Infers from its shapes where the samples are in a batch, and makes a batch of some of them.

Time steps and fields can look like samples, so a trace may refute the inferred layout.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surefoot._tensors.trees import Node, copy_batch, holds_only_scalars, join, rebuild

#: These say which axis of their input has the samples.
SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)
# A lone list this short, or a tuple, is more likely (inputs, targets) than a list of samples.
_MAX_FIELDS = 3


class Entry(NamedTuple):
    """A leaf of the batch, which has the samples along `axis`, or is part of one `sample`, or neither."""

    path: str
    value: Any
    axis: int | None = None
    sample: int | None = None


def _shape(leaf: Any) -> tuple[int, ...]:
    """Return the shape of a tensor or an array, the length of a plain list, and () for anything else."""
    if isinstance(leaf, np.ndarray) or (isinstance(leaf, Tensor) and not leaf.is_nested):
        return tuple(leaf.shape)
    return (len(leaf),) if isinstance(leaf, (list, tuple)) else ()


def _dtype(leaf: Any) -> str:
    return str(getattr(leaf, "dtype", "number" if isinstance(leaf, (int, float)) else type(leaf)))


def _is_empty(node: Node) -> bool:
    return node.value is None or node.parts == {} or 0 in _shape(node.value)


def _are_alike(first: Node, second: Node) -> bool:
    """Return whether two items could be samples of one list. Sizes may differ, and fields may be missing."""
    if _is_empty(first) or _is_empty(second) or (holds_only_scalars(first.value) and holds_only_scalars(second.value)):
        return True
    left, right = first.parts, second.parts
    if left is None or right is None:
        return left is right and len({(_dtype(node.value), len(_shape(node.value))) for node in (first, second)}) == 1
    if isinstance(first.value, tuple) and len(left) != len(right):
        return False
    shared = left.keys() & right.keys()
    return bool(shared) and all(_are_alike(left[key], right[key]) for key in shared)


def _is_sample_list(node: Node) -> bool:
    """Return whether a container's items could each be a sample."""
    if not node.parts or not isinstance(node.value, Sequence) or hasattr(node.value, "_fields"):
        return False
    items = [part for part in node.parts.values() if not _is_empty(part)]
    return all(_are_alike(items[0], item) for item in items[1:])


def _list_lengths(node: Node) -> list[int]:
    """Return the length of each list in a batch whose items could be its samples."""
    inner = [length for part in (node.parts or {}).values() for length in _list_lengths(part)]
    return [len(node.value), *inner] if _is_sample_list(node) else inner


class Layout(NamedTuple):
    """A reading of a batch as `size` samples. Each array has them on the first of `axes` of that size."""

    size: int
    axes: tuple[int, ...]
    in_lists: bool = False
    #: The samples' lengths in each array that concatenates them, as the targets of a CTC loss do.
    concatenated: tuple[tuple[int, ...], ...] = ()

    def entries(self, node: Node, path: str = "", sample: int | None = None) -> Iterator[Entry]:
        """Yield every leaf of the batch."""
        if node.parts is None:
            yield Entry(path, node.value, self._axis(node.value) if sample is None else None, sample)
            return
        is_split = sample is None and self._splits(node)
        for key, part in node.parts.items():
            yield from self.entries(part, join(path, key), key if is_split else sample)

    def select(self, node: Node, samples: Sequence[int]) -> Any:
        """Return a new batch of the given samples, which shares no container or tensor with the old."""
        if node.parts is None:
            if lengths := self._lengths_in(node.value):
                ends = list(accumulate(lengths))
                return _take(node.value, 0, [row for i in samples for row in range(ends[i] - lengths[i], ends[i])])
            return _take(node.value, self._axis(node.value), samples)
        if self._splits(node):
            return _take(node.value, 0, samples)
        return rebuild(node.value, [(key, self.select(part, samples)) for key, part in node.parts.items()])

    def divides(self, entry: Entry) -> bool:
        """Return whether an entry is divided among the samples, and not passed on whole."""
        return (entry.axis, entry.sample, self._lengths_in(entry.value)) != (None, None, None)

    def may_index_samples(self, batch: Node) -> bool:
        """Return whether an array that is passed on whole may hold places in the batch, as a graph's edges do."""
        whole = (entry.value for entry in self.entries(batch) if not self.divides(entry))
        arrays = (
            array for array in whole if _dtype(array).endswith(("int32", "int64")) and math.prod(_shape(array)) > 1
        )
        return any(0 < array.max() < self.size for array in arrays)

    def divides_all(self, batch: Node) -> bool:
        """Return whether every array is divided. One that is not may be what makes all the samples fail."""
        return all(self.divides(entry) for entry in self.entries(batch) if _shape(entry.value))

    def _lengths_in(self, leaf: Any) -> tuple[int, ...] | None:
        fitting = (lengths for lengths in self.concatenated if _shape(leaf)[:1] == (sum(lengths),))
        return next(fitting, None) if self._axis(leaf) is None else None

    def _axis(self, leaf: Any) -> int | None:
        shape = _shape(leaf)
        return next((axis for axis in self.axes if shape[axis : axis + 1] == (self.size,)), None)

    def _splits(self, node: Node) -> bool:
        if len(node.parts or ()) != self.size or not _is_sample_list(node):
            return False
        return self.in_lists or not any(hasattr(leaf, "shape") and _shape(leaf) for _, leaf in node.leaves())


NO_SAMPLES = Layout(0, ())


def _take(value: Any, axis: int | None, samples: Sequence[int]) -> Any:
    if axis is None:
        return copy_batch(value)
    if isinstance(value, np.ndarray):
        return value.take(samples, axis)
    if isinstance(value, Tensor):
        taken = value.detach().index_select(axis, torch.tensor(samples, dtype=torch.long, device=value.device))
        return taken.requires_grad_(value.requires_grad)
    items = [copy_batch(value[sample]) for sample in samples]
    return tuple(items) if isinstance(value, tuple) else items


class Guess(NamedTuple):
    """The likeliest layout, and the one to take if the step refutes it."""

    layout: Layout
    alternative: Layout | None = None
    #: Whether the shapes fit the alternative as well, so that it wins if the step keeps its axis longer.
    is_close: bool = False


def infer_layout(model: nn.Module, batch: Node) -> Guess:
    """Return the layout that accounts for most of the batch, with samples first unless there is a reason."""
    leaves = [leaf for _, leaf in batch.leaves()]
    shapes = list(dict.fromkeys(filter(None, map(_shape, leaves))))
    leading = [_array_layout(leaves, size, (0,)) for size in dict.fromkeys(shape[0] for shape in shapes)]
    listed = [Layout(size, (0,), in_lists=True) for size in _list_lengths(batch)]
    second = [_array_layout(leaves, shape[1], (1, 0)) for shape in shapes if len(shape) > 1]
    usual, time_first = _best(leading + listed, batch), _best(second, batch)
    if usual.in_lists:  # the items may yet be fields, such as observations, actions and rewards
        stacked = _best(leading, batch)
        is_tie = _score(stacked, batch)[0] == _score(usual, batch)[0]
        return Guess(usual, stacked, is_close=True) if is_tie and _matches(usual, batch) == 1 else Guess(usual)
    gain = _score(time_first, batch)[0] - _score(usual, batch)[0]
    if gain < 0 or time_first == NO_SAMPLES:
        return Guess(usual)
    # The second axis of a matrix of floats is its features, unless the step shows otherwise.
    on_second = (entry.value for entry in time_first.entries(batch) if entry.axis == 1)
    if not any(value.ndim > 2 or "float" not in _dtype(value) for value in on_second):
        return Guess(usual, time_first)
    layers = [module for module in model.modules() if isinstance(module, SEQUENCE_LAYERS)]
    if (gain and time_first.size == usual.size) or (layers and not layers[0].batch_first):
        return Guess(time_first, usual)
    return Guess(usual, time_first, is_close=gain > 0)


def _array_layout(leaves: list[Any], size: int, axes: tuple[int, ...]) -> Layout:
    """Return a layout of arrays, with the entries that give the samples' lengths in a concatenated one."""
    rows = {shape[0] for shape in map(_shape, leaves) if shape and shape[0] > size}
    counts = [leaf for leaf in leaves if _shape(leaf) == (size,) and "int" in _dtype(leaf)] if rows else []
    lengths = [tuple(leaf.tolist()) for leaf in counts]
    return Layout(size, axes, concatenated=tuple(n for n in lengths if sum(n) in rows and min(n, default=0) > 0))


def _best(layouts: list[Layout], batch: Node) -> Layout:
    possible = (layout for layout in dict.fromkeys(layouts) if layout.size)
    return max(possible, key=lambda layout: _score(layout, batch), default=NO_SAMPLES)


def _matches(layout: Layout, batch: Node) -> int:
    """Count the lists and arrays that are as long as a layout has samples."""
    return _list_lengths(batch).count(layout.size) + sum(entry.axis == 0 for entry in layout.entries(batch))


def _score(layout: Layout, batch: Node) -> tuple[int, bool, int]:
    """Rank a layout by the axes of the entries that it divides, then by its lists, then by their values."""
    shapes = [_shape(entry.value) for entry in layout.entries(batch) if layout.divides(entry)]
    # A number per record counts as one entry, and a square mask over time says little about the samples.
    axes = sum(1 if shape == (layout.size,) * 2 else len(shape) for shape in shapes)
    axes += shapes.count(()) // max(layout.size, 1)
    is_long = layout.size > _MAX_FIELDS and not (isinstance(batch.value, tuple) and len(batch.value) == layout.size)
    return axes, layout.in_lists and (is_long or _matches(layout, batch) > 1), sum(map(math.prod, shapes))
