"""Reads gradients as a backward pass leaves them, for as long as that shows what the look before the update cannot.

That is an infinity which clipping by value hides, the norm before clipping, and the micro-batch or rank at
fault. A loop with none of those is spared the second read and its hooks.
"""

import math
import sys
from collections.abc import Callable

from torch import Tensor
from torch.nn.parameter import is_lazy

from surefoot._guard.run import Run
from surefoot._guard.window import Item, Window
from surefoot._tensors.backward_end import BackwardEnd
from surefoot._tensors.marks import write_counts
from surefoot._tensors.scan import Total, all_tensors_finite, read, square_sum

# A loop must leave its gradients alone for this many steps before it is trusted to.
_TRIAL_STEPS = 3


class EarlyScan:
    """Fills in `Item.gradients`. `current()` returns the window whose item is running, if there is one."""

    def __init__(self, run: Run, current: Callable[[], Window | None]) -> None:
        self._run, self._current = run, current
        self._backward_end = BackwardEnd(self._backward_ended)
        self._watched: list[int] = []
        self._needed = run.ranks.size > 1 or run.scaler is not None or len(run.optimizers) > 1
        self._plain_steps = 0
        #: The gradients' write counts as the last scanned backward pass left them.
        self._writes: list[int] = []
        #: The squared norm that the last update was given.
        self._last_total = 0.0
        run.parallel.tap_gradients(self._reducing)

    @property
    def _resting(self) -> bool:
        return not self._needed and self._plain_steps >= _TRIAL_STEPS

    def follow_parameters(self) -> None:
        """Watch the backward passes of the parameters that are trained now; a loop may freeze and add some."""
        if not (self._resting or self._run.parallel.sharded):
            self._watch([p for p in self._run.parameters() if not is_lazy(p) and p.requires_grad])

    def note_update(self, window: Window, gradients: list[Tensor], total: float, early_total: float) -> None:
        """Learn from a step that has reached its update whether the loop does anything to its gradients."""
        if self._needed or window.loose:
            return
        self._last_total = total
        if len(window.items) > 1 or window.updated or total != early_total or write_counts(gradients) != self._writes:
            self._wake()
        elif not self._resting:
            self._plain_steps += 1
            if self._resting:
                self._watch([])

    def note_micro_batch(self, item: Item) -> None:
        """Catch up on an item that has ended without an update."""
        if unreduced := self._run.parallel.unreduced_gradients():
            item.gradients = [_own_total(unreduced)]
        elif self._resting:
            (total,) = read([_own_total(self._run.gradients())])
            if total not in (0, self._last_total):  # neither cleared nor left over, so a backward pass has run
                item.gradients = [total]
                self._wake()

    def close(self) -> None:
        self._watch([])
        self._run.parallel.tap_gradients(None)

    def _wake(self) -> None:
        self._needed = True
        self.follow_parameters()

    def _watch(self, parameters: list[Tensor]) -> None:
        if (watched := list(map(id, parameters))) != self._watched:
            self._watched = watched
            self._backward_end.watch(parameters)

    def _backward_ended(self) -> None:
        if window := self._current():
            gradients = self._run.gradients()
            window.note_evidence().gradients = [_own_total(gradients)]
            self._writes = write_counts(gradients)

    def _reducing(self, gradients: Tensor) -> None:
        if window := self._current():
            window.note_evidence().gradients.append(_own_total([gradients]))


def _own_total(gradients: list[Tensor]) -> Total:
    """Return the squared norm, kept finite if the values are and a second look is free."""
    total = square_sum(gradients)
    if isinstance(total, float) and total == math.inf and all_tensors_finite(gradients):
        return sys.float_info.max
    return total
