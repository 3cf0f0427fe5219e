"""Where the samples are in a batch, and how to make a batch of some of them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surefoot._tensors import trees


class Place(NamedTuple):
    """An entry of the batch, which has the samples along `axis`, or is part of one `sample`, or neither."""

    path: str
    value: Any
    axis: int | None = None
    sample: int | None = None


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    """Like `trees.children`, and also opens an ordinary object that has tensors as attributes."""
    pairs = trees.children(node)
    if pairs is None and not isinstance(node, (Tensor, nn.Module, type)):
        attributes = getattr(node, "__dict__", {})
        if any(isinstance(value, Tensor) for value in attributes.values()):
            return list(attributes.items())
    return pairs


def shape_of(leaf: Any) -> tuple[int, ...]:
    """Return the shape of a tensor or an array, and () for anything else."""
    is_array = isinstance(leaf, np.ndarray) or (isinstance(leaf, Tensor) and not leaf.is_nested)
    return tuple(leaf.shape) if is_array else ()


def _form(node: Any) -> object:
    """Return what the items of a list of samples have in common."""
    pairs = _children(node)
    if pairs is None:
        kind = float if isinstance(node, int) else type(node)
        return getattr(node, "dtype", kind), len(shape_of(node))
    if isinstance(node, list):
        return list, _form(node[0]) if node else None
    return [(key, _form(child)) for key, child in pairs]


def _is_list(node: Any, pairs: list[tuple[Any, Any]]) -> bool:
    """Return whether a container's items could each be a sample."""
    if isinstance(node, Mapping) or dataclasses.is_dataclass(node) or hasattr(node, "_fields"):
        return False
    forms = [_form(child) for _, child in pairs if child is not None and _children(child) != []]
    return isinstance(node, Sequence) and all(form == forms[0] for form in forms)


class Layout(NamedTuple):
    """A reading of a batch as `size` samples. Each array has them on the first of `axes` of that size."""

    size: int
    axes: tuple[int, ...]
    in_lists: bool

    def places(self, node: Any, path: str = "", sample: int | None = None) -> Iterator[Place]:
        """Yield every entry of the batch."""
        pairs = _children(node)
        if pairs is None:
            yield Place(path, node, self._axis(node) if sample is None else None, sample)
            return
        is_split = sample is None and self._splits(node, pairs)
        for key, child in pairs:
            yield from self.places(child, trees.join(path, key), key if is_split else sample)

    def select(self, node: Any, samples: Sequence[int]) -> Any:
        """Return a new batch of the given samples, which shares no container or tensor with the old."""
        pairs = _children(node)
        if pairs is None:
            return _take(node, self._axis(node), samples)
        if self._splits(node, pairs):
            items = [copy_batch(pairs[sample][1]) for sample in samples]
            return tuple(items) if isinstance(node, tuple) else items
        return trees.rebuild(node, [(key, self.select(child, samples)) for key, child in pairs])

    def _axis(self, leaf: Any) -> int | None:
        shape = shape_of(leaf)
        return next((axis for axis in self.axes if shape[axis : axis + 1] == (self.size,)), None)

    def _splits(self, node: Any, pairs: list[tuple[Any, Any]]) -> bool:
        if len(pairs) != self.size or not _is_list(node, pairs):
            return False
        return self.in_lists or not any(shape_of(place.value) for place in UNSPLIT.places(node))


def list_lengths(node: Any) -> Iterator[int]:
    """Yield the length of each list in a batch whose items could be its samples."""
    pairs = _children(node) or []
    if pairs and _is_list(node, pairs):
        yield len(pairs)
    for _, child in pairs:
        yield from list_lengths(child)


#: The reading of a batch in which no samples can be told apart.
UNSPLIT = Layout(0, (), in_lists=False)


def copy_batch(batch: Any) -> Any:
    """Return a copy that a step may edit freely."""
    return UNSPLIT.select(batch, ())


def _take(leaf: Any, axis: int | None, samples: Sequence[int]) -> Any:
    if axis is None:
        return trees.clone_tree(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.take(samples, axis)
    taken = leaf.detach().index_select(axis, torch.tensor(samples, device=leaf.device))
    return taken.requires_grad_(leaf.requires_grad)
