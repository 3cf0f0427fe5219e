"""Measures this rank's own gradients as a backward pass leaves them.

Clipping by value would hide an infinity, clipping by norm the size of a spike, and averaging the rank at fault.
"""

import math
import operator
import sys
from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor

from surefoot._compat.attributes import tensor_versions
from surefoot._compat.backward_end import BACKWARD_END, at_end_of_backward
from surefoot._state.components import TrainingComponents
from surefoot._tensors.scan import DeferredScalar, add, all_tensors_finite, deferred, square_sum


class PreClipMonitor:
    """Reads the gradients after each backward pass, or waits for the norm if the loop clips by norm anyway."""

    def __init__(self, components: TrainingComponents) -> None:
        self._components = components
        self._latest: BackwardPass | None = None
        self._report: Callable[[DeferredScalar], None] | None = None
        self._clips_by_norm = False

    def start(self, root: Tensor | None, *, is_scaled: bool) -> "BackwardPass":
        self.catch_up()
        return BackwardPass(self._components, root, self._latest, is_scaled=is_scaled)

    def measure(self, backward: "BackwardPass", report: Callable[[DeferredScalar], None]) -> None:
        """Report the squared gradient norm of a pass that has ended: now, or by the next `catch_up`."""
        self._latest, self._report = backward, report
        if backward.is_scaled or not self._clips_by_norm:
            self.catch_up()

    def take_norm(self, gradients: list[Tensor], norm: Tensor) -> None:
        if self._latest and self._latest.take_norm(gradients, norm):
            self.catch_up()
            self._clips_by_norm = True

    def catch_up(self) -> None:
        if self._latest and self._report:
            self._report(self._latest.squared_norm())
            self._report, self._clips_by_norm = None, False


class BackwardPass:
    """One backward pass, from just before it starts."""

    def __init__(
        self, components: TrainingComponents, root: Tensor | None, previous: "BackwardPass | None", *, is_scaled: bool
    ) -> None:
        self._components, self.is_scaled = components, is_scaled
        self._before = components.gradients()
        self._versions = tensor_versions(self._before)
        self._parts: list[DeferredScalar] = []
        self._hooks = ExitStack()
        self._sharding = sharding = components.parallel.sharding
        is_zeroed = previous is not None and self._versions[:1] != previous._versions and components.ranks.size == 1
        #: Whether the gradients of earlier passes have been cleared.
        self.starts_afresh = (is_zeroed or not self._before) and not sharding.hides_gradients
        if sharding.hides_gradients:
            self._hooks.enter_context(sharding.tapped(self._measure))
        elif components.ranks.size > 1 and root is not None and root.requires_grad and BACKWARD_END:
            self._hooks.enter_context(at_end_of_backward(root, lambda: self._measure(components.gradients())))

    def close(self) -> None:
        self._hooks.close()

    def continue_from(self, earlier: DeferredScalar | None) -> None:
        """Take the squared norm after the step's previous pass, if there was one."""
        if self._sharding.is_flat and earlier is not None:
            self._parts.append(earlier)

    def reached_parameters(self) -> bool:
        """Return whether the pass, now over, gave gradients to the guard's parameters."""
        components = self._components
        if self._sharding.hides_gradients:
            if unreduced := self._sharding.unreduced():
                self._measure(unreduced)
            return bool(self._parts)
        before, versions, self._before = self._before, self._versions, []
        self._versions = tensor_versions(self._first_gradient())
        if not before:
            return bool(self._versions)
        now = components.gradients()
        return list(map(id, now)) != list(map(id, before)) or tensor_versions(now) != versions

    def squared_norm(self) -> DeferredScalar:
        if not self._parts:
            self._measure(self._components.gradients())
        return add(self._parts)

    def take_norm(self, gradients: list[Tensor], norm: Tensor) -> bool:
        """Use the norm that gradient clipping has computed, if it is of this pass's gradients, as they were left."""
        components = self._components
        if components.ranks.size > 1 or self.is_scaled or self._sharding.hides_gradients:
            return False
        ours = components.gradients()
        is_ours = len(gradients) == len(ours) and (
            all(map(operator.is_, gradients, ours)) or set(map(id, gradients)) == set(map(id, ours))
        )
        if not is_ours or tensor_versions(self._first_gradient()) != self._versions:
            return False
        total = deferred(norm)
        if not self._parts and (isinstance(total, Tensor) or math.isfinite(total)):
            self._parts.append(total * total)
        return True

    def _first_gradient(self) -> list[Tensor]:
        return next(([p.grad] for p in self._components.parameters() if p.grad is not None), [])

    def _measure(self, gradients: list[Tensor]) -> None:
        total = square_sum(gradients)
        if isinstance(total, float) and total == math.inf and all_tensors_finite(gradients):
            total = sys.float_info.max  # only the sum has overflowed, which on the CPU is free to find out
        self._parts.append(total)
