"""What one replay is asked to do, and what it gives."""

import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

#: Yields parameters, each with what computes other values for this rank's part of it, given the question's `context`.
Weights = Callable[[Any], Iterable[tuple[Tensor, Callable[[], Tensor]]]]


class Trial(NamedTuple):
    """One rank can send it to the others, so its functions must be values that can be pickled and compared."""

    #: Which of the question's steps to run.
    label: Hashable
    #: Makes other inputs from the step's, such as some of its samples.
    inputs: Callable[[Any], Any] | None = None
    weights: Weights | None = None
    float32: bool = False
    backward: bool = False
    loss_scale: float = 1.0


class Outcome(NamedTuple):
    loss: float
    #: The norm of this rank's own gradient, before any averaging.
    grad_norm: float = 0.0
    #: That of each parameter that was asked for, or None for one without a gradient.
    grad_norms: tuple[float | None, ...] = ()
    uses_rng: bool = False

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.grad_norm)


class Observer:
    """Looks inside one replay, on this rank."""

    #: Otherwise each gradient is freed as soon as it has been computed.
    reads_gradients = False

    def watching(self, inputs: Any) -> AbstractContextManager[object]:
        """Return a context for the forward and backward passes."""
        return nullcontext()

    def observe_loss(self, loss: Tensor) -> bool:
        """Return whether the backward pass is still wanted."""
        return True

    def observe_error(self, error: Exception) -> bool:
        """Return whether an error of the forward pass is explained, and need not be raised."""
        return False

    def conclude(self) -> None:
        """The passes are over, and their buffers and gradients are still in place."""


class ReplayRefused(Exception):
    """A replay may not run, or not go on. The message is a clause that says why."""


class WouldCommunicate(ReplayRefused):
    """A replay has reached a collective, and the other ranks are not replaying with it."""


class OutOfStep(Exception):
    """Another rank's replay has failed, or is at another collective. One with other inputs may yet work."""
