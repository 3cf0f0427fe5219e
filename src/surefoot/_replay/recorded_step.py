"""What the replayer runs: an adapter's batch and loss function, or the recording of a loop."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from surefoot._state.rng import RNGState


class RecordedStep:
    """A step that can be run again: start from `rng_state`, and call `loss_fn(model, inputs)`."""

    _redraws = False
    #: For a part of a step, the places that its samples had.
    _samples: list[int] | None = None
    #: The loop's own tensors for the loss and its terms, each with its value in the latest replay.
    terms: Sequence[tuple[Tensor, Tensor]] = ()

    def __init__(self, inputs: Any, loss_fn: Callable[[Any, Any], Tensor], rng_state: RNGState) -> None:
        self.inputs, self.loss_fn, self.rng_state = inputs, loss_fn, rng_state

    @property
    def modules(self) -> list[nn.Module]:
        """The outermost modules that `loss_fn` is known to call, in or outside the model."""
        return []

    @property
    def code(self) -> list[Any]:
        """The functions and modules that a replay runs, but for torch's own operations, and what it hands them."""
        return [self.loss_fn]

    @property
    def holders(self) -> Sequence[object]:
        """The objects from whose attributes a replay takes its code and the arguments of that."""
        return [self]

    @property
    def carried(self) -> set[str]:
        """The paths of the inputs that the model has computed in an earlier step."""
        return set()

    @property
    def gap(self) -> str | None:
        """A clause that says how a replay may differ from the step, or None if it has the same inputs."""
        return None

    def redrawn(self, rng_state: RNGState) -> "RecordedStep":
        """Return the same step with its random numbers drawn from another RNG state."""
        twin = copy.copy(self)
        twin.rng_state, twin._redraws = rng_state, True
        return twin

    def part(self, selection: Any) -> "RecordedStep":
        """Return the same step on `selection(inputs)`, which has `selection.samples` or else all of them."""
        inputs, twin = selection(self.inputs), copy.copy(self)
        twin.inputs = inputs
        if (samples := getattr(selection, "samples", None)) is not None:
            twin._samples = [self._samples[sample] for sample in samples] if self._samples else samples
        return twin

    def update_terms(self) -> None:
        """Give the loop's loss tensors the values that they had in the latest replay."""
        for own, value in self.terms:
            own.data.copy_(value)
