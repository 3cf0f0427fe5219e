"""Follows non-finite values from one operation to the next."""

import cmath
import math
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from surefoot._compat.cuda import is_large_share_of_memory
from surefoot._compat.dispatch import Call, dense_parts, is_dense, tensors_in
from surefoot._diagnosis.attribution import Attribution, TaintedInput, surviving_samples
from surefoot._diagnosis.provenance import (
    KEEPS_MASK,
    SPREAD_AGE,
    Kind,
    OpRecord,
    Origin,
    PathStep,
    Provenance,
    allocates,
    may_be_mask,
    nonfinite_elements,
    record_op,
)
from surefoot._diagnosis.reads import Reads
from surefoot._diagnosis.sample_axes import SampleAxes
from surefoot._diagnosis.sites import Site, Sites
from surefoot._diagnosis.taint import (
    InitialTaint,
    ProducerMap,
    TaintedElements,
    TaintMap,
    mark_uninitialised,
    written_elements,
)

# A harmless NaN is dropped soon after it is made. One that is older than this, and is the only origin in an
# operation, is taken to cause all that is non-finite there, which spares running a large model twice.
_MAX_TESTED_AGE, _MAX_TESTED_AGE_IF_SMALL = 4 * SPREAD_AGE, 256 * SPREAD_AGE
_SMALL_ELEMENTS = 1 << 15


class Tracker:
    """Keeps the taint, the producers and the sample axes up to date as operations run."""

    def __init__(self, model: nn.Module, axes: SampleAxes, reads: Reads) -> None:
        self.sites, self.axes, self._reads = Sites(model), axes, reads
        self._taint, self.producers = TaintMap(reads), ProducerMap()
        self.initial = InitialTaint(self._taint, self.producers, axes)
        #: The last non-finite value that left torch through `.item()`, since it may come back as a number.
        self._exported: tuple[str, Provenance] | None = None
        #: The provenance of what the last collective delivers.
        self._sent: Provenance | None = None

    def blame(self, tensor: Tensor) -> Provenance | None:
        """Return the provenance that is to blame for a tensor's non-finite values, or None if it has none."""
        parts = dense_parts(tensor)
        sources = [source.used_by("") for part in parts for source, _ in self._read(part, part)]
        return min(sources, key=lambda source: source.precedence, default=None)

    def before(self, call: Call) -> dict[int, Tensor]:
        """Return, by id, copies of the operands that a call is about to overwrite."""
        self.sites.note_new_nodes(call.op.name)
        if call.op.is_collective:
            own = (tainted.source for tainted in self._tainted_inputs(call, {}) if tainted.source.origin.is_own)
            self._sent = next(own, Provenance(Origin(Kind.REMOTE)))
            self._receive(call.inputs(), self._sent)
        if call.op.is_view or call.op.is_collective or not (written := call.written()):
            return {}
        read = set(map(id, call.inputs()))
        return {id(t): t.clone() for t in written if id(t) in read and is_dense(t)}

    def after(self, call: Call, copies: dict[int, Tensor], result: Any) -> None:
        """Account for a call that has run."""
        if call.op.is_view:
            return
        outputs = call.outputs(result)
        if call.op.is_collective and self._sent:  # its outputs may not have arrived yet
            self._receive(outputs, self._sent)
            return
        if isinstance(result, float) and not math.isfinite(result) and (source := self.blame(call.inputs()[0])):
            self._exported = repr(result), source
        self.axes.follow(call, outputs)
        self._taint_outputs(call, copies, outputs)
        self.producers.follow(call, outputs, self.sites.current(call.op.name) if allocates(call.op.name) else None)

    def _read(self, tensor: Tensor, values: Tensor) -> list[TaintedElements]:
        """Return the taint of a dense tensor. `values` may be a copy from before it was overwritten."""
        if self._reads.is_finite(values):
            return []
        parts = self._taint.read(tensor)
        if len(parts) > 1:
            nonfinite = nonfinite_elements(values)
            parts = [
                (source, own)
                for source, own in parts
                if own is None or self._reads.any(own & nonfinite, ("is left", source and source.origin.kind))
            ]
        known = []
        for source, own in parts:
            if source and source.origin.is_uninitialised and len(source.steps) <= 1:  # still in the new memory
                written = written_elements(values)
                source = None if (written if own is None else written & own).any() else source
            known.append((source or self._untraced(tensor, values), own))
        return known

    def _untraced(self, tensor: Tensor, values: Tensor) -> Provenance:
        """Return the provenance of non-finite values that no traced operation wrote."""
        if self._sent and not may_be_mask(values):  # a backend may deliver through memory of its own
            return self._sent
        if self.producers.knows(tensor) or tensor.grad_fn:  # so they were made during this step
            site, earlier = self.producers.of(tensor).allocation, self._taint.earliest_fault()
            return Provenance(Origin.found_in(values, Kind.UNTRACED, site=site, earlier=earlier)).presuming_mask(values)
        return Provenance(Origin.found_in(values, Kind.STATE if values.isnan().any() else Kind.DELIBERATE))

    def _tainted_inputs(self, call: Call, copies: dict[int, Tensor]) -> list[TaintedInput]:
        inputs: dict[object, TaintedInput] = {}
        for tensor in call.inputs():
            for part in dense_parts(tensor):
                values = copies.get(id(part), part)
                for source, elements in self._read(part, values):
                    source = source.used_by(call.op.name)
                    inputs.setdefault(source.origin.identity, TaintedInput(source)).add(values, source, elements)
        return sorted(inputs.values(), key=lambda tainted: tainted.source.precedence)

    def _receive(self, tensors: list[Tensor], source: Provenance) -> None:
        for part in (part for tensor in tensors for part in dense_parts(tensor)):
            self._taint.write(part, [(source, None)])

    def _taint_outputs(self, call: Call, copies: dict[int, Tensor], outputs: list[Tensor]) -> None:
        dense = ((index, part) for index, tensor in enumerate(outputs) for part in dense_parts(tensor))
        if not (nonfinite := [(index, part) for index, part in dense if not self._reads.is_finite(part)]):
            return
        inputs = self._tainted_inputs(call, copies)
        self._reads.subject = tuple(tainted.source.origin.kind for tainted in inputs)
        as_called = call.replace(lambda tensor: copies.get(id(tensor), tensor)) if copies else call
        is_tested = not inputs or (call.is_repeatable and _needs_experiment(inputs, call.inputs() + outputs))
        site = self.sites.current(call.op.name)
        attribution = Attribution(as_called, inputs, self._reads)
        tainted = []
        for index, output in nonfinite:
            if allocates(call.op.name):
                mark_uninitialised(output)
            parts: list[TaintedElements]
            if is_tested:
                inherited, new = attribution.attribute(index, output)
                parts = [*inherited, *self._originate(call, as_called, site, output, new)]
            else:
                parts = [(inputs[0].source, None)]
            tainted.append((output, [self._advance(as_called, site, index, output, part) for part in parts]))
        for output, parts in tainted:
            self._taint.write(output, parts)

    def _advance(self, call: Call, site: Site, index: int, output: Tensor, part: TaintedElements) -> TaintedElements:
        """Return a part of an output with this operation added to its provenance."""
        source, elements = part
        origin = source.origin

        def own() -> Tensor:
            return nonfinite_elements(output) if elements is None else elements

        # A move to another device is no use of the values, and would hide the line that is.
        is_counted = (elements is not None or output.numel() <= _SMALL_ELEMENTS) and not _changes_device(call, output)
        step = PathStep(site, own().count_nonzero(), output.numel()) if is_counted else None
        if origin.rows and call.op.name == "embedding":
            rows = call.named["indices"][own().any(-1)].unique().tolist()
            samples = self.axes.samples_of(self.axes.tag(output), own())
            source = replace(source, origin=replace(origin, rows=tuple(rows)), samples=samples)
        elif source.samples and len(source.samples) > 1:
            samples = surviving_samples(self.axes, self._reads, source, call, index, output, own())
            source = replace(source, samples=samples)
        is_mask = origin.kind is Kind.DELIBERATE and source.misuse is None
        if is_mask and origin.site is not site and call.op.name not in KEEPS_MASK:
            source = replace(source, misuse=Origin(Kind.COMPUTED, site, record=record_op(call, output, own())))
        return source.extend(step, spreads=not call.op.is_pointwise), elements

    def _originate(self, call: Call, as_called: Call, site: Site, output: Tensor, new: Tensor) -> list[TaintedElements]:
        """Return the taint of the non-finite values that an operation made itself."""
        if not self._reads.any(new, "is new"):
            return []
        numbers = [v for v in call.named.values() if isinstance(v, (float, complex)) and not cmath.isfinite(v)]
        is_literal = call.op.name == "lift_fresh"
        if source := self._from_python(numbers, output if is_literal else None):
            return [(source, new)]
        parts: list[TaintedElements] = []
        if is_literal or any(map(cmath.isinf, numbers)):
            written, new = new & ~output.isnan(), new & output.isnan()
            if self._reads.any(written, "is written"):
                parts.append((Provenance(Origin(Kind.DELIBERATE, site)), written))
        if self._reads.any(new, "is computed"):
            origin = Origin(Kind.COMPUTED, site, record=self._record(call, as_called, output, new))
            parts.append((Provenance(origin, samples=self.axes.samples_of(self.axes.tag(output), new)), new))
        return parts

    def _from_python(self, numbers: list[complex], literal: Tensor | None) -> Provenance | None:
        """Return the provenance of non-finite numbers that enter torch, if they are the batch's or left it before."""
        if literal is not None:
            if source := self.initial.array_behind(literal):
                return source
            numbers = [literal.sum().item()]
        if self._exported and self._exported[0] in map(repr, numbers):
            return self._exported[1]
        return self.initial.number_behind(numbers[0]) if numbers else None

    def _record(self, call: Call, as_called: Call, output: Tensor, elements: Tensor) -> OpRecord:
        record = record_op(as_called, output, elements)
        by_zero = record.op == "div" and record.value("other") == 0
        causes = tensors_in(call.named["other"]) if by_zero else call.inputs()
        uses_batch = any(self.axes.tag(tensor) is not None for tensor in causes)
        return replace(
            record,
            producers={name: self.producers.of(v) for name, v in call.named.items() if isinstance(v, Tensor)},
            uses_only_data=uses_batch and not any(self.producers.of(tensor).uses_weights for tensor in causes),
        )


def _changes_device(call: Call, output: Tensor) -> bool:
    return call.op.name in ("_to_copy", "copy") and call.inputs()[0].device != output.device


def _needs_experiment(inputs: list[TaintedInput], tensors: list[Tensor]) -> bool:
    if not all(is_dense(t) and not (t.is_floating_point() and t.dtype.itemsize == 1) for t in tensors):
        return False  # their values cannot be replaced
    source, is_small = inputs[0].source, all(tensor.numel() <= _SMALL_ELEMENTS for tensor in tensors)
    is_young = source.age <= (_MAX_TESTED_AGE_IF_SMALL if is_small else _MAX_TESTED_AGE)
    is_young = is_young and not any(map(is_large_share_of_memory, tensors))  # an experiment needs copies
    return len(inputs) > 1 or is_young or source.origin.kind is Kind.DELIBERATE
