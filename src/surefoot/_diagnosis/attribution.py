"""Shares out an operation's bad outputs among the trails of its bad inputs, by experiment.

The operation is run again with the bad inputs healed, all of them or all but one trail's. What is bad in the
first run was made here; what is bad in the second is that trail's. No rule per operation is needed.
"""

from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from surefoot._diagnosis.origins import Kind, Trail
from surefoot._diagnosis.stains import bad_elements
from surefoot._tensors.dispatch import Call

# Inside the domain of log, sqrt, acos, atanh and logit, and safe to divide by.
_HARMLESS = 0.5


@dataclass
class Suspect:
    """A trail among an operation's inputs, with its elements in each, by the input's id."""

    trail: Trail
    elements: dict[int, Tensor | None] = field(default_factory=dict)

    def add(self, tensor: Tensor, trail: Trail, elements: Tensor | None) -> None:
        self.trail = self.trail.join(trail)
        known = self.elements.get(id(tensor), elements)
        self.elements[id(tensor)] = None if known is None or elements is None else known | elements

    def within(self, tensor: Tensor) -> Tensor:
        """Return its elements in one of the inputs that hold some."""
        elements = self.elements[id(tensor)]
        return bad_elements(tensor) if elements is None else elements & bad_elements(tensor)


class Attribution:
    """The experiments on one call. `suspects` are in order of precedence."""

    def __init__(self, call: Call, suspects: list[Suspect]) -> None:
        self._call, self._suspects = call, suspects
        self._runs: dict[int, list[Tensor]] = {}

    def share_out(self, index: int, output: Tensor) -> tuple[list[tuple[Trail, Tensor]], Tensor]:
        """Return the inherited shares of the call's output of that index, and the elements made afresh."""
        bad = bad_elements(output)
        if not self._suspects:
            return [], bad
        try:
            fresh = bad & self._bad_with(None, index)
        except RuntimeError:  # the operation refuses the healed values, or its shape depends on them
            return [(self._suspects[0].trail, bad)], torch.zeros_like(bad)
        if self._call.op.is_pointwise and fresh.any():
            fresh &= ~reduce(torch.logical_or, (self._beside(suspect, bad) for suspect in self._suspects))
        left = bad & ~fresh
        shares = [left]
        if len(self._suspects) > 1:
            shares = []
            for suspect in self._suspects:
                shares.append(left & self._bad_with(suspect, index))
                if self._call.op.is_pointwise:
                    shares[-1] &= self._beside(suspect, bad)
                left = left & ~shares[-1]
            shares[0] |= left  # bad only by their joint work
        for suspect, share in zip(self._suspects, shares, strict=True):
            if suspect.trail.origin.kind is Kind.DELIBERATE:
                turned = share & output.isnan()
                fresh |= turned
                share &= ~turned
        pairs = zip(self._suspects, shares, strict=True)
        return [(suspect.trail, share) for suspect, share in pairs if share.any()], fresh

    def _beside(self, suspect: Suspect, like: Tensor) -> Tensor:
        """Return the outputs of an elementwise operation that have a suspect's value as an operand."""
        masks = [suspect.within(t).to(like.device) for t in self._call.inputs() if id(t) in suspect.elements]
        return reduce(torch.logical_or, masks, torch.zeros_like(like))

    def _bad_with(self, kept: Suspect | None, index: int) -> Tensor:
        if id(kept) not in self._runs:
            healed = self._call.replace(lambda tensor: self._heal(tensor, kept))
            self._runs[id(kept)] = [bad_elements(output) for output in healed.rehearse()]
        return self._runs[id(kept)][index]

    def _heal(self, tensor: Tensor, kept: Suspect | None) -> Tensor:
        if not any(id(tensor) in suspect.elements for suspect in self._suspects if suspect is not kept):
            return tensor
        elements = bad_elements(tensor)
        if kept and id(tensor) in kept.elements:
            elements &= ~kept.within(tensor)
        return heal(tensor, elements)


def heal(tensor: Tensor, elements: Tensor) -> Tensor:
    """Return a copy of a tensor, in the same memory format, with a harmless value at the given elements."""
    return tensor.clone().masked_fill_(elements, _HARMLESS)
