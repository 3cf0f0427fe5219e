"""Where the samples are in a batch, and how to make a batch of some of them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from surefoot._tensors import trees


class Place(NamedTuple):
    """An entry of the batch, which has the samples along `axis`, or is part of one `sample`, or neither."""

    path: str
    value: Any
    axis: int | None = None
    sample: int | None = None


def _attributes(node: Any) -> dict[str, Any]:
    # A module or a data set may travel with a batch, but is no part of it.
    if isinstance(node, (Tensor, nn.Module, Dataset, type, ModuleType)):
        return {}
    slots = [name for kind in type(node).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(node, name) for name in slots if hasattr(node, name)} | dict(getattr(node, "__dict__", {}))


def _leads_to(root: Any, target: Any) -> bool:
    seen, pending = {}, [root]
    while pending and (node := pending.pop()) is not target:
        if id(node) not in seen:
            seen[id(node)] = node
            pending += [child for _, child in trees.children(node) or _attributes(node).items()]
    return node is target


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    """Like `trees.children`, and also opens an ordinary object that holds arrays, but for references to itself."""
    if (pairs := trees.children(node)) is not None:
        return pairs
    attributes = _attributes(node)
    if not any(isinstance(leaf, (Tensor, np.ndarray)) for _, leaf in trees.leaves(attributes)):
        return None
    return [(name, value) for name, value in attributes.items() if not _leads_to(value, node)]


def shape_of(leaf: Any) -> tuple[int, ...]:
    """Return the shape of a tensor or an array, and () for anything else."""
    is_array = isinstance(leaf, np.ndarray) or (isinstance(leaf, Tensor) and not leaf.is_nested)
    return tuple(leaf.shape) if is_array else ()


def _is_blank(node: Any) -> bool:
    return node is None or _children(node) == [] or 0 in shape_of(node)


def _kind(leaf: Any) -> object:
    return getattr(leaf, "dtype", float if isinstance(leaf, int) else type(leaf)), len(shape_of(leaf))


def _are_alike(first: Any, second: Any) -> bool:
    """Return whether two items could be samples of one list. Sizes may differ, and fields may be missing."""
    if _is_blank(first) or _is_blank(second):
        return True
    left, right = _children(first), _children(second)
    if left is None or right is None:
        return left is right and _kind(first) == _kind(second)
    if isinstance(first, tuple) and len(left) != len(right):
        return False
    fields = dict(right)
    shared = [(child, fields[key]) for key, child in left if key in fields]
    return bool(shared) and all(_are_alike(*pair) for pair in shared)


def _is_list(node: Any, pairs: list[tuple[Any, Any]]) -> bool:
    """Return whether a container's items could each be a sample."""
    if not isinstance(node, Sequence) or hasattr(node, "_fields"):
        return False
    items = [child for _, child in pairs if not _is_blank(child)]
    return all(_are_alike(items[0], item) for item in items[1:])


class Layout(NamedTuple):
    """A reading of a batch as `size` samples. Each array has them on the first of `axes` of that size."""

    size: int
    axes: tuple[int, ...]
    in_lists: bool
    #: The samples' lengths in each array that joins them end to end, as the targets of a CTC loss are.
    joins: tuple[tuple[int, ...], ...] = ()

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
            if lengths := self._lengths_in(node):
                ends = list(accumulate(lengths))
                return _take(node, 0, [row for i in samples for row in range(ends[i] - lengths[i], ends[i])])
            return _take(node, self._axis(node), samples)
        if self._splits(node, pairs):
            items = [copy_batch(pairs[sample][1]) for sample in samples]
            return tuple(items) if isinstance(node, tuple) else items
        return trees.rebuild(node, [(key, self.select(child, samples)) for key, child in pairs])

    def divides(self, place: Place) -> bool:
        """Return whether an entry is shared out among the samples, and not passed on whole."""
        return (place.axis, place.sample, self._lengths_in(place.value)) != (None, None, None)

    def divides_all(self, batch: Any) -> bool:
        """Return whether every array is shared out. One that is not may be what makes all the samples fail."""
        return all(self.divides(place) for place in self.places(batch) if shape_of(place.value))

    def _lengths_in(self, leaf: Any) -> tuple[int, ...] | None:
        """Return the samples' lengths in an array that joins them end to end; None for any other entry."""
        fitting = (lengths for lengths in self.joins if shape_of(leaf)[:1] == (sum(lengths),))
        return next(fitting, None) if self._axis(leaf) is None else None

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
    taken = leaf.detach().index_select(axis, torch.tensor(samples, dtype=torch.long, device=leaf.device))
    return taken.requires_grad_(leaf.requires_grad)
