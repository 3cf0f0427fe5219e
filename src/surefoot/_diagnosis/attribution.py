"""Finds out by experiment which of an operation's non-finite inputs cause each of its non-finite outputs.

The operation is run again with harmless values in place of the non-finite ones: all of them, or all but those
of one origin or one sample. What is non-finite in the first run was made here. No rule per operation is needed.
"""

from dataclasses import dataclass, field
from functools import reduce
from itertools import compress

import torch
from torch import Tensor

from surefoot._compat.dispatch import Call
from surefoot._diagnosis.provenance import Kind, Provenance, nonfinite_elements
from surefoot._diagnosis.reads import Reads
from surefoot._diagnosis.sample_axes import Along, SampleAxes

# Each sample costs one run of the operation in which the samples meet, which is usually the loss.
_MAX_RERUN_ELEMENTS = 1 << 26
# These drop no bad value.
_KEEP_ALL = {
    *("sum", "mean", "mm", "addmm", "bmm", "convolution", "stack", "cat", "mse_loss", "_softmax"),
    *("_log_softmax", "native_batch_norm", "cudnn_batch_norm", "native_layer_norm"),
}
# Inside the domain of log, sqrt, acos, atanh and logit, and safe to divide by.
_HARMLESS = 0.5


@dataclass
class TaintedInput:
    """One origin's values among an operation's inputs, with their elements in each, by the input's id."""

    source: Provenance
    elements: dict[int, Tensor | None] = field(default_factory=dict)

    def add(self, tensor: Tensor, source: Provenance, elements: Tensor | None) -> None:
        self.source = self.source.join(source)
        known = self.elements.get(id(tensor), elements)
        self.elements[id(tensor)] = None if known is None or elements is None else known | elements

    def within(self, tensor: Tensor) -> Tensor:
        """Return its elements in one of the inputs that hold some."""
        elements = self.elements[id(tensor)]
        return nonfinite_elements(tensor) if elements is None else elements & nonfinite_elements(tensor)


class Attribution:
    """The experiments on one call. `inputs` are in order of precedence."""

    def __init__(self, call: Call, inputs: list[TaintedInput], reads: Reads) -> None:
        self._call, self._inputs, self._reads = call, inputs, reads
        self._runs: dict[int, list[Tensor]] = {}

    def attribute(self, index: int, output: Tensor) -> tuple[list[tuple[Provenance, Tensor]], Tensor]:
        """Return the elements of an output that each origin causes, and those that the operation made itself."""
        bad = nonfinite_elements(output)
        if not self._inputs:
            return [], bad
        try:
            new = bad & self._nonfinite_with(None, index)
        except RuntimeError:  # the operation refuses the harmless values, or its shape depends on them
            return [(self._inputs[0].source, bad)], torch.zeros_like(bad)
        if self._call.op.is_pointwise and self._reads.any(new, "may be new"):
            new &= ~reduce(torch.logical_or, (self._beside(tainted, bad) for tainted in self._inputs))
        left = bad & ~new
        parts = [left]
        if len(self._inputs) > 1:
            parts = []
            for tainted in self._inputs:
                parts.append(left & self._nonfinite_with(tainted, index))
                if self._call.op.is_pointwise:
                    parts[-1] &= self._beside(tainted, bad)
                left = left & ~parts[-1]
            parts[0] |= left  # non-finite only when they meet
        for tainted, part in zip(self._inputs, parts, strict=True):
            if tainted.source.origin.kind is Kind.DELIBERATE:
                turned = part & output.isnan()
                new |= turned
                part &= ~turned
        are_left = self._reads.flags(torch.stack([part.any() for part in parts]), ("is inherited", index))
        return list(compress(zip((tainted.source for tainted in self._inputs), parts, strict=True), are_left)), new

    def _beside(self, tainted: TaintedInput, like: Tensor) -> Tensor:
        """Return the outputs of an elementwise operation that have an origin's value as an operand."""
        masks = [tainted.within(t).to(like.device) for t in self._call.inputs() if id(t) in tainted.elements]
        return reduce(torch.logical_or, masks, torch.zeros_like(like))

    def _nonfinite_with(self, kept: TaintedInput | None, index: int) -> Tensor:
        if id(kept) not in self._runs:
            harmless = self._call.replace(lambda tensor: self._without_others(tensor, kept))
            self._runs[id(kept)] = [nonfinite_elements(output) for output in harmless.rerun()]
        return self._runs[id(kept)][index]

    def _without_others(self, tensor: Tensor, kept: TaintedInput | None) -> Tensor:
        if not any(id(tensor) in tainted.elements for tainted in self._inputs if tainted is not kept):
            return tensor
        elements = nonfinite_elements(tensor)
        if kept and id(tensor) in kept.elements:
            elements &= ~kept.within(tensor)
        return replace_nonfinite(tensor, elements)


def replace_nonfinite(tensor: Tensor, elements: Tensor) -> Tensor:
    """Return a copy of a tensor, in the same memory format, with a harmless value at the given elements."""
    return tensor.clone().masked_fill_(elements, _HARMLESS)


def _keeps_all(call: Call) -> bool:
    selects = call.op.name in ("where", "masked_fill", "nan_to_num", "fmax", "fmin", "threshold_backward")
    return call.op.name in _KEEP_ALL or (call.op.is_pointwise and not selects)


def surviving_samples(
    axes: SampleAxes, reads: Reads, source: Provenance, call: Call, index: int, output: Tensor, elements: Tensor
) -> frozenset[int] | None:
    """Return those of an origin's samples that reach the given elements of an output; None if unknown."""
    samples = source.samples or frozenset()
    if isinstance(tag := axes.tag(output), Along):
        are_present = reads.flags(axes.has_marked(tag, elements), ("samples", samples))
        return frozenset(sample for sample in samples if are_present[sample]) or None
    if isinstance(tag, int):
        return samples & {tag} or None
    inputs = [tensor for tensor in call.inputs() if not reads.is_finite(tensor)]
    tags = {id(tensor): axes.tag(tensor) for tensor in inputs}
    separate = {key: tag for key, tag in tags.items() if isinstance(tag, Along)}
    if not separate or len(separate) < len(tags):
        # The samples have met, so the proof lasts only while nothing is dropped.
        counts = (nonfinite_elements(tensor).count_nonzero().to(output.device) for tensor in inputs)
        bad = sum(counts, elements.new_zeros((), dtype=torch.long))
        is_all_read = bool(source.steps) and reads.any(bad >= source.steps[-1].bad.to(bad.device), "is all read")
        is_saturated = bad == sum(tensor.numel() for tensor in inputs)
        return samples if is_all_read and (_keeps_all(call) or reads.any(is_saturated, "is saturated")) else None
    size = sum(tensor.numel() for tensor in call.inputs())
    if not call.is_repeatable or size * len(samples) > _MAX_RERUN_ELEMENTS:
        return samples if _keeps_all(call) else None

    def survives(sample: int) -> Tensor:
        def isolate(tensor: Tensor) -> Tensor:
            if id(tensor) not in separate:
                return tensor
            return replace_nonfinite(
                tensor, nonfinite_elements(tensor) & ~axes.elements_of(separate[id(tensor)], tensor, sample)
            )

        return (nonfinite_elements(call.replace(isolate).rerun()[index]) & elements).any()

    ordered = sorted(samples)
    return frozenset(compress(ordered, reads.flags(torch.stack(list(map(survives, ordered))), samples))) or None
