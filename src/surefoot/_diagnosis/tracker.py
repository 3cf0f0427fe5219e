"""Follows bad values from one operation to the next."""

import cmath
import math
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from surefoot._diagnosis.attribution import Attribution, Suspect
from surefoot._diagnosis.axes import SampleAxes
from surefoot._diagnosis.facts import Facts, gather_facts
from surefoot._diagnosis.given import Given
from surefoot._diagnosis.lineage import Lineage
from surefoot._diagnosis.masks import carries_mask, judge_mask, may_be_mask
from surefoot._diagnosis.origins import SPREAD_AGE, Kind, Origin, Step, Trail
from surefoot._diagnosis.proofs import surviving_samples
from surefoot._diagnosis.sites import Site, Sites
from surefoot._diagnosis.stains import Share, Stains, bad_elements
from surefoot._tensors.dispatch import Call, dense_parts, is_dense, tensors_in
from surefoot._tensors.scan import is_finite

# A harmless NaN is dropped soon after it is made. One that has come further than this, and is alone in an
# operation, is taken to be the source of all that is bad there, which spares running a large model twice.
_YOUNG_TRAIL, _YOUNG_TRAIL_IF_SMALL = 4 * SPREAD_AGE, 256 * SPREAD_AGE
_SMALL_ELEMENTS = 1 << 15


class Tracker:
    """Keeps the stains and the sample axes up to date as operations run."""

    def __init__(self, model: nn.Module, axes: SampleAxes) -> None:
        self.sites = Sites(model)
        self.axes = axes
        self.stains = Stains()
        self.given = Given(self.stains, self.axes)
        self._lineage = Lineage(model)
        #: The last bad value that left torch through `.item()`, since it may come back as a number.
        self._escaped: tuple[str, Trail] | None = None
        #: The trail of what the last collective delivers.
        self._sent: Trail | None = None

    def blame(self, tensor: Tensor) -> Trail | None:
        """Return the trail that is to blame for a tensor's bad values, or None if it has none."""
        trails = [judge_mask(t, "") for part in dense_parts(tensor) for t, _ in self._shares(part, part)]
        return min(trails, key=lambda trail: trail.precedence, default=None)

    def blame_number(self) -> Trail:
        """Return the trail of a bad Python number; one with no site if it did not come from a tensor."""
        return self._escaped[1] if self._escaped else Trail(Origin(Kind.COMPUTED))

    def before(self, call: Call) -> dict[int, Tensor]:
        """Return, by id, copies of the operands that a call is about to overwrite."""
        self.sites.note_new_nodes(call.op.name)
        if call.op.is_collective:
            self._sent = self._contribution(call)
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
        if isinstance(result, float) and not math.isfinite(result) and (trail := self.blame(call.inputs()[0])):
            self._escaped = repr(result), trail
        self.axes.follow(call, outputs)
        self._account(call, copies, outputs)
        self._lineage.follow(call, outputs)

    def _shares(self, tensor: Tensor, values: Tensor) -> list[Share]:
        """Return the shares of a dense tensor. `values` may be a copy from before it was overwritten."""
        if is_finite(values):
            return []
        shares = self.stains.read(tensor)
        if len(shares) > 1:
            bad = bad_elements(values)
            shares = [(trail, own) for trail, own in shares if own is None or (own & bad).any()]
        return [(trail or self._untraced(values), own) for trail, own in shares]

    def _untraced(self, values: Tensor) -> Trail:
        # A backend may deliver a collective's result through memory of its own.
        return self._sent if self._sent and not may_be_mask(values) else self.given.unknown(values)

    def _suspects(self, call: Call, copies: dict[int, Tensor]) -> list[Suspect]:
        suspects: dict[object, Suspect] = {}
        for tensor in call.inputs():
            for part in dense_parts(tensor):
                values = copies.get(id(part), part)
                for trail, elements in self._shares(part, values):
                    trail = judge_mask(trail, call.op.name)
                    suspects.setdefault(trail.origin.identity, Suspect(trail)).add(values, trail, elements)
        return sorted(suspects.values(), key=lambda suspect: suspect.trail.precedence)

    def _contribution(self, call: Call) -> Trail:
        """Return the trail of what a collective delivers: another rank's, unless this one sends harm."""
        trails = (suspect.trail for suspect in self._suspects(call, {}))
        return next((trail for trail in trails if trail.origin.is_own), Trail(Origin(Kind.REMOTE)))

    def _receive(self, tensors: list[Tensor], trail: Trail) -> None:
        for part in (part for tensor in tensors for part in dense_parts(tensor)):
            self.stains.write(part, [(trail, None)])

    def _account(self, call: Call, copies: dict[int, Tensor], outputs: list[Tensor]) -> None:
        bad = [(i, part) for i, t in enumerate(outputs) for part in dense_parts(t) if not is_finite(part)]
        if not bad:
            return
        suspects = self._suspects(call, copies)
        as_called = call.replace(lambda tensor: copies.get(id(tensor), tensor)) if copies else call
        is_small = all(t.numel() <= _SMALL_ELEMENTS for t in call.inputs() + outputs)
        can_rehearse = call.is_repeatable and all(map(_can_heal, call.inputs() + outputs))
        is_examined = not suspects or (can_rehearse and _needs_experiment(suspects, is_small))
        site = self.sites.current(call.op.name)
        attribution = Attribution(as_called, suspects)
        stained = []
        for index, output in bad:
            shares: list[Share] = []
            if is_examined:
                inherited, fresh = attribution.share_out(index, output)
                shares += [*inherited, *self._originate(call, as_called, site, output, fresh)]
            else:
                shares.append((suspects[0].trail, None))
            stained.append((output, [self._advance(as_called, site, index, output, s) for s in shares]))
        for output, shares in stained:
            self.stains.write(output, shares)

    def _advance(self, call: Call, site: Site, index: int, output: Tensor, share: Share) -> Share:
        """Return a share of an output with this operation added to its trail."""
        trail, elements = share
        counted = bad_elements(output) if elements is None and output.numel() <= _SMALL_ELEMENTS else elements
        step = None if counted is None else Step(site, int(counted.count_nonzero()), output.numel())
        if trail.samples and len(trail.samples) > 1:
            own = bad_elements(output) if counted is None else counted
            trail = replace(trail, samples=surviving_samples(self.axes, trail, call, index, output, own))
        is_mask = trail.origin.kind is Kind.DELIBERATE and trail.misuse is None
        if is_mask and trail.origin.site is not site and not carries_mask(call.op.name):
            own = bad_elements(output) if counted is None else counted
            misuse = Origin(Kind.COMPUTED, site, facts=gather_facts(call, output, own))
            trail = replace(trail, misuse=misuse)
        return trail.extend(step, spreads=not call.op.is_pointwise), elements

    def _originate(self, call: Call, as_called: Call, site: Site, output: Tensor, fresh: Tensor) -> list[Share]:
        """Return the shares of the bad values that an operation made itself."""
        if not fresh.any():
            return []
        numbers = [v for v in call.named.values() if isinstance(v, (float, complex)) and not cmath.isfinite(v)]
        is_literal = call.op.name == "lift_fresh"
        if trail := self._from_python(numbers, output if is_literal else None):
            return [(trail, fresh)]
        shares: list[Share] = []
        if is_literal or any(map(cmath.isinf, numbers)):
            written, fresh = fresh & ~output.isnan(), fresh & output.isnan()
            if written.any():
                shares.append((Trail(Origin(Kind.DELIBERATE, site)), written))
        if fresh.any():
            facts = self._describe(call, as_called, output, fresh)
            samples = self.axes.samples_of(self.axes.tag(output), fresh)
            shares.append((Trail(Origin(Kind.COMPUTED, site, facts=facts), samples=samples), fresh))
        return shares

    def _from_python(self, numbers: list[complex], literal: Tensor | None) -> Trail | None:
        """Return the trail of bad numbers that enter torch, if they are the batch's or have left it before."""
        if literal is not None:
            if trail := self.given.array_behind(literal):
                return trail
            numbers = [literal.sum().item()]
        if self._escaped and self._escaped[0] in map(repr, numbers):
            return self._escaped[1]
        return self.given.number_behind(numbers[0]) if numbers else None

    def _describe(self, call: Call, as_called: Call, output: Tensor, elements: Tensor) -> Facts:
        operands = {name: value for name, value in call.named.items() if isinstance(value, Tensor)}
        facts = gather_facts(as_called, output, elements)
        by_zero = facts.op == "div" and facts.value("other") == 0
        causes = tensors_in(call.named["other"]) if by_zero else call.inputs()
        return replace(
            facts,
            makers={name: self._lineage.of(tensor).maker for name, tensor in operands.items()},
            uses_weights=self._lineage.uses_weights(causes),
            uses_batch=any(self.axes.tag(tensor) is not None for tensor in causes),
        )


def _can_heal(tensor: Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_floating_point() and tensor.dtype.itemsize == 1)


def _needs_experiment(suspects: list[Suspect], is_small: bool) -> bool:
    trail = suspects[0].trail
    is_young = trail.age <= (_YOUNG_TRAIL_IF_SMALL if is_small else _YOUNG_TRAIL)
    return len(suspects) > 1 or is_young or trail.origin.kind is Kind.DELIBERATE
