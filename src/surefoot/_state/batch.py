"""Keeps a batch as it arrived, so that it can be replayed and saved after the loop has popped from it or edited it."""

import logging
import numbers
from operator import attrgetter
from typing import Any

from surefoot._compat.attributes import tensor_versions
from surefoot._failures import failures
from surefoot._state.rng import RNGState
from surefoot._tensors.mapped import is_mapped
from surefoot._tensors.trees import batch_tensors, copy_batch

logger = logging.getLogger("surefoot")

_MAX_FIRST_CLONE_BYTES = 32 * 2**20


class KeptBatch:
    """A copy of a batch's containers, with the RNG state at its arrival.

    Its tensors are cloned only until the `previous` batch shows that the loop does not write to them, or if they
    lie in a mapped file.
    """

    def __init__(self, batch: Any, previous: "KeptBatch | None") -> None:
        self.rng_state = RNGState.capture()
        #: False for an index or a step number, with which the loop finds or draws its data by itself.
        self.holds_data = not (batch is None or isinstance(batch, numbers.Integral))
        self._loop_edits: bool = previous is not None and (previous._loop_edits or previous._is_edited())
        self._is_cloned = self._loop_edits
        try:
            self._tensors = batch_tensors(batch)
            #: Roughly the memory that it keeps alive.
            self.nbytes = sum(tensor.element_size() * tensor.numel() for tensor in self._tensors)
            self.is_on_device = not all(map(attrgetter("is_cpu"), self._tensors))
            if any(map(is_mapped, self._tensors)):
                self._is_cloned, self._tensors = True, []
            self._is_cloned |= previous is None and self.nbytes <= _MAX_FIRST_CLONE_BYTES
            self._copy = copy_batch(batch) if self._is_cloned else copy_batch(batch, lambda _, tensor: tensor)
        except failures():
            logger.debug("A batch could not be copied; a replay will use it as it is then.", exc_info=True)
            self._copy, self._tensors, self.nbytes, self.is_on_device = batch, [], 0, False
        if self._loop_edits:  # the clone is all that is needed
            self._tensors = []
        self._versions = tensor_versions(self._tensors)

    def _is_edited(self) -> bool:
        return tensor_versions(self._tensors) != self._versions

    def is_recoverable(self) -> bool:
        return self._is_cloned or not self._is_edited()

    def recover(self) -> Any:
        """Return the batch as it arrived. It must not be edited."""
        return self._copy
