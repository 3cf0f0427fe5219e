"""Keeps a batch as it arrived, so that it can be replayed after the loop has popped from it or edited it."""

import logging
from typing import Any

from torch import Tensor

from surefoot._tensors.layouts import local
from surefoot._tensors.marks import write_counts
from surefoot._tensors.randomness import RandomState
from surefoot._tensors.trees import clone_tree, leaves, map_leaves

logger = logging.getLogger("surefoot")


class KeptBatch:
    """A batch, a copy of its containers and, with `clone`, of its tensors, which can cost as much as a step."""

    def __init__(self, batch: Any, random_state: RandomState, *, clone: bool, numbered: bool) -> None:
        self._batch, self._cloned, self._numbered = batch, clone, numbered
        #: The generators as they were when the batch arrived.
        self.random_state = random_state
        self._leaves: list[Any] = []
        self._tensors: list[Tensor] = []
        try:
            self._copy = map_leaves(self._keep, batch)
        except Exception:
            logger.debug("A batch could not be copied; a replay will use it as it is then.", exc_info=True)
            self._copy, self._tensors = batch, []
        self._writes = write_counts(self._tensors)

    def _keep(self, leaf: Any) -> Any:
        self._leaves.append(leaf)
        if not isinstance(leaf, Tensor):
            return leaf
        self._tensors.append(leaf)
        return clone_tree(leaf) if self._cloned else leaf

    def edited(self) -> bool:
        """Return whether one of its tensors has been written in place."""
        return write_counts(self._tensors) != self._writes

    def recoverable(self) -> bool:
        return self._cloned or not self.edited()

    def recover(self) -> Any:
        """Return the batch itself if it is as it arrived, and otherwise a new copy of what arrived."""
        if self._copy is self._batch and not self._tensors:
            return self._batch
        untouched = [id(leaf) for _, leaf in leaves(self._batch)] == list(map(id, self._leaves))
        return self._batch if untouched and not self.edited() else clone_tree(self._copy)

    def data_of(self, recovered: Any) -> Any:
        """Return a recovered item without the number that `enumerate` put before it."""
        return recovered[1] if self._numbered else recovered

    def size(self) -> int:
        """Return roughly how many bytes it keeps alive."""
        return sum(local(tensor).element_size() * tensor.numel() for tensor in self._tensors)
