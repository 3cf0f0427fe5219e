"""Finds what fp16 does without making a NaN: overflows that end in zeros, underflow, and a shrinking headroom."""

import math

import torch

from surefoot._causes.activations import Fp16Results
from surefoot._causes.experiments import Batch, Experiments
from surefoot._causes.history import History
from surefoot._causes.run_warnings import SilentFailure
from surefoot._causes.wording import listed
from surefoot._records import RootCause

_LARGEST = torch.finfo(torch.float16).max
_SHORTEST_GAP, _LONGEST_GAP = 10, 150
# A scaler halves its scale at each overflow, so it finds one that works sooner than this.
_DROPPED_STEPS, _DROPPED_STEPS_AT_ONE_SCALE = 40, 20


class Fp16Audit:
    """Replays a forward pass now and then, and more often as its values come closer to overflowing."""

    def __init__(self, history: History, experiments: Experiments) -> None:
        self._history, self._experiments = history, experiments
        #: The step and the largest fp16 value of each module, at the previous audit.
        self._previous: tuple[int, dict[str, float]] | None = None
        self._harmless: set[str] = set()
        self._dropped_at: list[float] = []
        #: After how many steps this rank wants the next audit.
        self.gap = _SHORTEST_GAP

    def run(self, batch: Batch) -> SilentFailure | None:
        results = Fp16Results()
        self.gap = min(2 * self.gap, _LONGEST_GAP)
        if self._experiments.run(batch, activations=results) is None:
            return None
        is_new = not self._harmless.issuperset(results.overflows)
        self._harmless.update(results.overflows)
        # A scaler keeps the gradients from underflowing.
        if results.largest and (is_new or not self._history.components.scaler):
            failure = self._compare_with_float32(batch, results)
            if failure:
                return failure
        return self._headroom(batch.step, results.largest)

    def _compare_with_float32(self, batch: Batch, results: Fp16Results) -> SilentFailure | None:
        layers = self._history.layers
        named = {n: p for n, p in zip(layers.names, layers.parameters, strict=True) if p.requires_grad and p.dim() > 1}
        half, full = (
            self._experiments.run(batch, gradients_of=list(named.values()), float32=float32)
            for float32 in (False, True)
        )
        if not (half and full and half.is_finite and full.is_finite):
            return None
        norms = zip(named, half.grad_norms, full.grad_norms, strict=True)
        largest = max((norm or 0.0 for norm in full.grad_norms), default=0.0)
        lost = {name: (low or 0.0, high) for name, low, high in norms if high and (low or 0.0) < high / 2}
        # A gradient that is negligible beside the others may be lost without harm.
        lost = {name: pair for name, pair in lost.items() if pair[1] > 1e-3 * largest}
        loss_differs = abs(half.loss - full.loss) > 0.1 * abs(full.loss) + self._history.trend.noise
        if not lost and not (loss_differs and results.overflows):
            return None
        evidence = f"The loss is {half.loss:.4g}, and {full.loss:.4g} in float32."
        for name, (low, high) in list(lost.items())[:1]:
            evidence = f"The gradient norm of {name} is {low:.3g}, and {high:.3g} in float32."
        for module, op in results.overflows.items():
            place = f"{op} in {listed([module])}"
            cause = RootCause(
                kind="precision",
                names=tuple(filter(None, results.overflows)),
                evidence=f"{place} passes {_LARGEST:.0f}, and later operations make that finite again. {evidence}",
                fix=f"Compute {place} in float32, or use bf16.",
                confirmed=True,
            )
            return SilentFailure("an fp16 overflow gives a wrong result without a NaN", cause)
        cause = RootCause(
            kind="precision",
            names=tuple(lost),
            evidence=f"The gradients of {listed(list(lost))} underflow in fp16. {evidence}",
            fix="Scale the loss with a torch.amp.GradScaler, or use bf16.",
            confirmed=True,
        )
        return SilentFailure("gradients are lost to rounding", cause)

    def _headroom(self, step: int, values: dict[str, float]) -> SilentFailure | None:
        (before, earlier), self._previous = self._previous or (step, {}), (step, values)
        # A value that never changes is a constant, such as a mask.
        changing = {name: value for name, value in values.items() if 0 < earlier.get(name, 0) != value and value}
        if not changing or step <= before:
            return None
        module = max(changing, key=changing.__getitem__)
        value, headroom = changing[module], _LARGEST / changing[module]
        growth = math.log(value / earlier[module]) / (step - before)
        steps_left = math.log(headroom) / growth if growth > 0 else math.inf
        self.gap = int(max(min(self.gap, steps_left / 3), _SHORTEST_GAP))
        is_growing = value > 1.2 * earlier[module] and headroom < 4 and steps_left < 1000
        if not (is_growing or headroom < 1.25):
            return None
        cause = RootCause(
            kind="precision",
            names=tuple(filter(None, [module])),
            evidence=f"The largest value in {listed([module])} is {value:.0f}, and was {earlier[module]:.0f} at step "
            f"{before}. fp16 ends at {_LARGEST:.0f}, which leaves a headroom of {headroom:.2g} times.",
            fix=f"Use bf16, or run {listed([module])} in float32. If the values keep growing, normalise them.",
        )
        return SilentFailure("fp16 is close to overflowing", cause)

    def note_scaler(self, *, overflow: bool, scale: float) -> SilentFailure | None:
        """Count the updates that a GradScaler drops in a row."""
        if not overflow:
            self._dropped_at.clear()
            return None
        if len(dropped := self._dropped_at) > _DROPPED_STEPS:
            return None
        dropped.append(scale)
        is_stuck = dropped[0] == scale
        if len(dropped) != (_DROPPED_STEPS_AT_ONE_SCALE if is_stuck else _DROPPED_STEPS):
            return None
        cause = RootCause(
            kind="precision",
            evidence=f"The last {len(dropped)} steps all had a non-finite gradient, at loss scales from "
            f"{dropped[0]:g} to {scale:g}.",
            fix="The scale never falls. Call scaler.update() after each step, and keep one scaler for the whole run."
            if is_stuck
            else "Use bf16, or find the operation with surefoot.diagnose and compute it in float32.",
        )
        return SilentFailure("the GradScaler lets no update through", cause)
