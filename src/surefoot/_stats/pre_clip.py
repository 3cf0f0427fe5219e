"""Measures this rank's own gradients as a backward pass leaves them.

Clipping by value would hide an infinity, clipping by norm the size of a spike, and averaging the rank at fault.
"""

import math
import operator
import sys
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from surefoot._compat.attributes import tensor_versions
from surefoot._compat.backward_end import BACKWARD_END, at_end_of_backward
from surefoot._compat.sharding import shard_count
from surefoot._state.components import TrainingComponents
from surefoot._state.optimizer import gradients_of, is_set
from surefoot._step import MicroBatch, StepState
from surefoot._tensors.scan import DeferredScalar, add, all_tensors_finite, deferred, square_sum

_grad = operator.attrgetter("grad")
_EXPORT_TEST_INTERVAL = 16


class Clipped(NamedTuple):
    """Gradients whose norm was `norm` before it was limited to `max_norm`."""

    monitor: "PreClipMonitor"
    norm: DeferredScalar
    max_norm: float
    gradients: list[Tensor]
    #: Their versions afterwards. They show a write by TorchScript or another thread, which no mode sees.
    versions: list[int]


class PreClipMonitor:
    """Reads the gradients after each backward pass, or waits for the norm if the loop clips by norm anyway."""

    def __init__(self, components: TrainingComponents) -> None:
        self._components = components
        self._latest: BackwardPass | None = None
        #: Where the latest pass's norm is to go, until it has been read.
        self.waiting: tuple[StepState, MicroBatch] | None = None
        #: If the loop changes to clipping by value, an infinity in its next step goes unseen, and is clipped.
        self._clips_by_norm = False
        #: Whether the loop has so far gone from clipping straight to the update, so that it is worth watching for that.
        self._is_left_alone = True

    def start(self, root: Tensor | None, *, is_scaled: bool) -> "BackwardPass":
        if self.waiting:
            self.catch_up()
        return BackwardPass(self._components, root, self._latest, is_scaled=is_scaled)

    def measure(self, backward: "BackwardPass", step: StepState, micro_batch: MicroBatch) -> None:
        """Note the squared gradient norm of a pass that has ended: now, or by the next `catch_up`."""
        self._latest, self.waiting = backward, (step, micro_batch)
        step.gradients = micro_batch.gradients = 0.0
        if backward.is_scaled or not self._clips_by_norm:
            self.catch_up()

    def take_norm(self, parameters: Any, norm: Tensor, max_norm: Any) -> "Clipped | None":
        """Use the norm that clipping has computed, if it is of the latest pass's gradients, and say what it leaves."""
        if not (self._latest and (total := self._latest.take_norm(parameters, norm)) is not None):
            return None
        self.catch_up()
        self._clips_by_norm = True
        is_plain = type(max_norm) in (int, float) and max_norm > 0 and self._is_left_alone
        self._is_left_alone = False  # until the update finds it so
        gradients = [*filter(is_set, map(_grad, self._latest.leaves))]
        return Clipped(self, total, max_norm, gradients, []) if is_plain else None

    def note_untouched(self, clipped: Clipped, step: StepState) -> None:
        """Work out what a read of the gradients would give, which is not finite if their norm was not."""
        monitor, norm, limit, gradients, versions = clipped
        if step.number % _EXPORT_TEST_INTERVAL == 1 and _may_be_shared_with_numpy(gradients):
            return  # and the loop is never again taken to leave them alone
        if monitor is self and versions == tensor_versions(gradients):
            now = norm.clamp(max=limit) if isinstance(norm, Tensor) else min(norm, limit)
            step.clipped_gradients, self._is_left_alone = now * now + norm * 0, True

    def catch_up(self) -> None:
        if self._latest and self.waiting:
            (step, micro_batch), self.waiting, self._clips_by_norm = self.waiting, None, False
            micro_batch.gradients = self._latest.squared_norm()
            step.gradients = None if step.gradients is None else micro_batch.gradients


class BackwardPass:
    """One backward pass, from just before it starts."""

    def __init__(
        self, components: TrainingComponents, root: Tensor | None, previous: "BackwardPass | None", *, is_scaled: bool
    ) -> None:
        self._components, self.is_scaled = components, is_scaled
        self.leaves = components.leaves()
        self._before = gradients_of(self.leaves)
        self.found_gradients = bool(self._before)
        self._versions = tensor_versions(self._before) if self._before else []
        self._parts: list[DeferredScalar] = []
        #: What must be removed when the pass is over.
        self.hook: AbstractContextManager[object] | None = None
        self._sharding = sharding = components.parallel.sharding
        is_zeroed = previous is not None and self._versions[:1] != previous._versions and components.ranks.size == 1
        #: Whether the gradients of earlier passes have been cleared.
        self.starts_afresh = (is_zeroed or not self._before) and not sharding.hides_gradients
        self._has_reduced = False
        if sharding.hides_gradients:
            self.hook = sharding.tapped(self._note_reduction if components.reads_shards else self._measure)
        elif components.ranks.size > 1 and root is not None and root.requires_grad and BACKWARD_END:
            self.hook = at_end_of_backward(root, lambda: self._measure(components.gradients()))

    def continue_from(self, earlier: DeferredScalar) -> None:
        """Take the squared norm after the step's previous pass."""
        if self._sharding.is_flat:
            self._parts.append(earlier)

    def reached_parameters(self) -> bool:
        """Return whether the pass, now over, gave gradients to the guard's parameters."""
        if self._sharding.hides_gradients:
            if unreduced := self._sharding.unreduced():
                self._measure(unreduced)
            elif self._has_reduced and (shards := self._components.gradients()):
                self._parts.append(square_sum(shards) * shard_count(shards[0]))  # so that the ranks' mean is the whole
            return bool(self._parts)
        if used := self._components.used_gradients:
            self._parts.append(sum(used.values()))
            return True
        before, versions, self._before = self._before, self._versions, []
        first = list(islice(filter(is_set, map(_grad, self.leaves)), 1))
        self._versions = tensor_versions(first)
        if not before:
            return bool(first)
        now = gradients_of(self.leaves)
        return list(map(id, now)) != list(map(id, before)) or tensor_versions(now) != versions

    def squared_norm(self) -> DeferredScalar:
        if not self._parts:
            self._measure(self._components.gradients())
        return self._parts[0] if len(self._parts) == 1 else add(self._parts)

    def take_norm(self, parameters: Any, norm: Tensor) -> DeferredScalar | None:
        """Return the norm, if it is of this pass's gradients, as they were left."""
        ours = self.leaves
        if self._components.ranks.size > 1 or self.is_scaled or self._sharding.gathers or self._sharding.is_flat:
            return None
        is_same = type(parameters) is list and len(parameters) == len(ours) and all(map(operator.is_, parameters, ours))
        parameters = [parameters] if isinstance(parameters, Tensor) else parameters
        if not is_same and set(map(id, gradients_of(parameters))) != set(map(id, gradients_of(ours))):
            return None
        if tensor_versions(list(islice(filter(is_set, map(_grad, ours)), 1))) != self._versions:
            return None
        total = deferred(norm)
        if not self._parts and (isinstance(total, Tensor) or math.isfinite(total)):
            self._parts.append(total * total)
        return total

    def _note_reduction(self, gradients: list[Tensor]) -> None:
        self._has_reduced = True

    def _measure(self, gradients: list[Tensor]) -> None:
        total = square_sum(gradients)
        if isinstance(total, float) and total == math.inf and all_tensors_finite(gradients):
            total = sys.float_info.max  # only the sum has overflowed, which on the CPU is free to find out
        self._parts.append(total)


def _may_be_shared_with_numpy(gradients: list[Tensor]) -> bool:
    try:
        return not all(map(UntypedStorage.resizable, map(Tensor.untyped_storage, gradients)))
    except RuntimeError:  # one has no storage of its own
        return True
