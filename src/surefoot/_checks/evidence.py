"""The questions that can be asked about one troubled step. Each experiment runs at most once, when it is asked for."""

import math
from functools import cached_property
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot._checks.activations import Activations
from surefoot._checks.check import LiesIn
from surefoot._checks.experiments import Experiments
from surefoot._checks.history import Batch
from surefoot._checks.weights import AfterPartOfUpdate, FromCopy
from surefoot._checks.wording import loss_phrase
from surefoot._diagnosis import StateReset, half_of
from surefoot._records import Diagnosis, Hint
from surefoot._records.input_names import input_name
from surefoot._replay import Outcome, Weights
from surefoot._state.optimizer import parameters_of
from surefoot._step import Finding
from surefoot._tensors.layouts import local
from surefoot._tensors.scan import read
from surefoot._tensors.summaries import summarize
from surefoot._tensors.trees import parse_batch

# An input is bad data if it is this many times as large as any in the good batches that are kept.
_OUTLIER_FACTOR = 10.0
_STEPS_OF_GRADIENTS = 30


class Comparison(NamedTuple):
    """A good batch's loss when it was trained on, and on the present weights, where it may be infinite."""

    batch: Batch
    then: float
    now: float

    @property
    def rise(self) -> float:
        return self.now - self.then


class Evidence:
    """This rank's view of a fault, a jump of the loss, or a divergence."""

    def __init__(self, experiments: Experiments, finding: Finding) -> None:
        step, history = experiments.step, experiments.history
        self.history, self.trend, self.experiments, self.shown = history, history.trend, experiments, history.shown
        losses = read([-math.inf if batch.loss is None else batch.loss for batch in step.micro_batches])
        worst = max(range(len(losses)), key=losses.__getitem__, default=-1)
        batch = (
            Batch(step, worst if finding.micro_batch < 0 else finding.micro_batch, finding.value) if losses else None
        )
        self.finding, self.metrics, self.batch = finding, (metrics := history.metrics_of(step)), batch
        self.diagnosis = finding.diagnosis or Diagnosis()
        self.hint = Hint.of(self.diagnosis.hint)
        self.is_fault = finding.kind == "fault"
        loss = self.trend.recent_loss if finding.kind == "divergence" else metrics.loss
        #: How far the loss is above the run's best.
        self.rise = math.inf if self.is_fault else 0.0 if loss is None else loss - self.trend.best
        # Only a backward pass shows a fault that leaves the loss finite.
        needs_backward = self.is_fault and batch is not None and math.isfinite(batch.loss)
        self._gradients_of = parameters_of(history.optimizer) if needs_backward else []
        self._after_parts: dict[float, float | None] = {}

    @property
    def is_exact(self) -> bool:
        """Whether a replay is known to compute what the step did."""
        return bool(self.batch and self.batch.recording and not self.batch.recording.gap)

    @property
    def was_calm(self) -> bool:
        """Whether the loss was ordinary up to the step before this one."""
        last = self.trend.recent[-1].loss if self.trend.recent else None
        return last is None or max(last, self.trend.level) - self.trend.best <= self.trend.margin

    @property
    def harmful_rise(self) -> float:
        """The rise of a batch's loss that shows the same trouble."""
        trend = self.trend
        return max(min(trend.margin, 0.3 * self.rise) if self.rise > 0 else trend.margin, trend.noise)

    def input_name(self, path: str) -> str:
        return input_name(self.batch.recording.inputs, path) if self.batch and self.batch.recording else path

    def loss_of(self, batch: Batch | None, weights: Weights | None = None) -> float | None:
        """Return a batch's loss on these weights: infinity if it has a fault, and None if it cannot be run."""
        reset = self.state_reset(batch) if self.is_fault and batch is not self.batch else None
        loss = _loss(self.experiments.run(batch, weights=weights, gradients_of=self._gradients_of, observer=reset))
        return math.inf if reset and reset.hid_constants else loss

    def state_reset(self, batch: Batch | None) -> StateReset:
        return StateReset(
            [self.history.components.model, *(batch.recording.modules if batch and batch.recording else ())]
        )

    @cached_property
    def good_batches(self) -> Comparison | None:
        """The middle result of the good batches from before the trouble, on the present weights."""
        onset, kept = self.finding.onset, list(self.history.good_batches)
        results: list[Comparison] = []
        # A slow rise looks calm at first, so all the batches from before it may have been replaced.
        for batch in reversed([batch for batch in kept if onset is None or batch.step <= onset] or kept[:1]):
            if (now := self.loss_of(batch)) is not None:
                results.append(Comparison(batch, batch.loss, now))
                if len(results) == 2 and len({result.rise > self.harmful_rise for result in results}) == 1:
                    break
        return sorted(results, key=lambda result: result.rise)[(len(results) - 1) // 2] if results else None

    @property
    def weights_fail(self) -> bool | None:
        return None if self.good_batches is None else self.good_batches.rise > self.harmful_rise

    @property
    def on_good_batches(self) -> str | None:
        """A sentence on what the good batches showed, or on why they were not tried."""
        if self.good_batches is None:
            return self.experiments.obstacle and f"No experiment was run, because {self.experiments.obstacle}."
        batch, then, now = self.good_batches
        verdict = "now fail too" if self.weights_fail else "still do well on these weights"
        losses = f"had a loss of {then:.4g} and now gives {loss_phrase(now)}"
        return f"Earlier batches {verdict}: that of step {self.shown(batch.step)} {losses}."

    @property
    def lr_before_rise(self) -> float | None:
        """The learning rate from before it was raised, if it has been. The guard's own warm-up does not count."""
        rates = [metrics.lr for metrics in self.trend.recent if metrics.lr]
        if not rates:
            return None
        lowest = max(min(self.trend.best_lr or math.inf, *rates), self.history.rewarmed_lr)
        return lowest if max(rates[-20:]) > 1.3 * lowest else None

    @cached_property
    def own_rise(self) -> float:
        """How far this rank's batch is above the usual loss. Another rank's batch may be the bad one."""
        if self.is_fault:
            ranks = self.finding.ranks
            return math.inf if not ranks or self.history.components.ranks.rank in ranks else 0.0
        return self.batch.loss - self.trend.best if self.batch else 0.0

    @cached_property
    def rise_on_earlier_weights(self) -> float | None:
        """How far this batch is above the usual loss on a copy from calmer times, or else before the last update."""
        if copy := self.history.calm_weights:
            loss, usual = self.loss_of(self.batch, FromCopy("calm_weights")), copy.loss
        elif self.was_calm and self.knows_last_update:
            loss, usual = self.loss_of(self.batch, AfterPartOfUpdate(0.0)), self.trend.level
        else:
            return None
        return None if loss is None else loss - usual

    @cached_property
    def own_loss(self) -> float | None:
        return self.loss_of(self.batch)

    @cached_property
    def loss_in_float32(self) -> float | None:
        """Activations take twice the memory then. So a backward pass runs on half the batch, if that fails too."""
        run, batch, trained = self.experiments.run, self.batch, self._gradients_of
        recording = batch.recording if batch and trained else None
        half = (
            half_of(self.history.components.model, recording.inputs, self.diagnosis.samples or [])
            if recording
            else None
        )
        if not half or _loss(run(batch, inputs=half, gradients_of=trained)) != math.inf:
            return _loss(run(batch, float32=True, gradients_of=trained))
        on_half = _loss(run(batch, inputs=half, float32=True, gradients_of=trained))
        return on_half if on_half in (None, math.inf) else _loss(run(batch, float32=True))

    @cached_property
    def lies_in(self) -> LiesIn:
        if self._batch_is_at_fault():
            return LiesIn.BATCH
        return (
            LiesIn.NEITHER if self.weights_fail is False and not self.own_rise > self.harmful_rise else LiesIn.WEIGHTS
        )

    def _batch_is_at_fault(self) -> bool:
        if not self.own_rise > self.harmful_rise and self.trend.steps:
            return False
        if self.good_batches is None:
            return not self.trend.steps  # no update has been made yet
        if self.is_fault and not self.weights_fail:
            return True
        if (earlier := self.rise_on_earlier_weights) is None:
            return not self.weights_fail
        if not (earlier >= 0.3 * self.own_rise and earlier > self.harmful_rise):
            return False
        # Training on bad batches harms the weights too, but less than those batches fail on any weights.
        return earlier > 1.5 * self.good_batches.rise or self._has_learned_other_data(earlier)

    def _has_learned_other_data(self, earlier: float) -> bool:
        """Return whether the weights have only traded the good batches for ones like this, as on a new task."""
        return 0.8 * max(self.own_rise, self.rise) <= earlier < math.inf and self._fails_on_any_weights is False

    @cached_property
    def _fails_on_any_weights(self) -> bool | None:
        """Whether a good batch fails on the earlier weights too, as after a change of the model's code or settings."""
        if not (self.history.calm_weights and (good := self.good_batches)):
            return None
        loss = self.loss_of(good.batch, FromCopy("calm_weights"))
        return None if loss is None else loss - good.then > self.harmful_rise

    @cached_property
    def unprovoked_jump(self) -> int | None:
        """The step at which the loss jumped after ordinary updates, if so it did and the data may have changed there.

        Earlier batches then fail because the model has forgotten them, and updates are large because it is learning.
        """
        step = None if self.is_fault else self.trend.unprovoked_jump(self.finding.onset or 0, self.rise)
        if step is None or (earlier := self.rise_on_earlier_weights) is None:
            return step
        return step if earlier > self.harmful_rise and not self._fails_on_any_weights else None

    def activations(self, weights: Weights | None = None) -> Activations:
        """Measure a good batch's forward pass, on the present weights or others."""
        measured = Activations(self.history.components.model)
        self.experiments.run(self.good_batches and self.good_batches.batch, weights=weights, observer=measured)
        return measured

    @cached_property
    def knows_last_update(self) -> bool:
        return next(self.history.exact_last_updates(), None) is not None

    @cached_property
    def loss_after_harmful_update(self) -> float | None:
        """The loss of the last update's own batch, if that update has raised it."""
        batch = self.history.last_batch
        if not batch or not self.knows_last_update or (loss := self.loss_of(batch)) is None:
            return None
        return loss if loss - batch.loss > self.harmful_rise / 2 else None

    def loss_after_part_of_update(self, fraction: float) -> float | None:
        if fraction not in self._after_parts:
            self._after_parts[fraction] = self.loss_of(self.history.last_batch, AfterPartOfUpdate(fraction))
        return self._after_parts[fraction]

    @cached_property
    def update_size(self) -> float:
        """The last update's norm over the weights' norm, for the middle one of the trained matrices."""
        matrices = ((local(p).detach(), update()) for p, update in self.history.exact_last_updates() if p.dim() > 1)
        sizes = read([update.norm() / (values - update).norm() for values, update in matrices])
        if not self.knows_last_update and len(samples := self.history.layers.samples) > 1:
            before, now = samples[-2], samples[-1]
            chosen = self.history.is_matrix & (before.size > 0) & np.isfinite(before.size) & (now.moved > 0)
            sizes = list(now.change[chosen] / before.size[chosen] / max(now.updates, 1))
        sizes = [size for size in sizes if math.isfinite(size)]  # a matrix may start at zero
        return median(sizes) if sizes else 0.0

    @property
    def largest_earlier_grad_norm(self) -> float | None:
        norms = [metrics.grad_norm for metrics in list(self.trend.recent)[-_STEPS_OF_GRADIENTS:]]
        return None if None in norms else max(filter(None, norms), default=None)  # a norm may have overflowed

    @cached_property
    def outlier(self) -> str | None:
        """A sentence on an input that is far outside the range of the good batches, if there is one."""
        earlier = [_ranges(batch) for batch in self.history.good_batches]
        for path, (low, high) in _ranges(self.batch).items():
            bounds = [bound for ranges in earlier for bound in ranges.get(path, ())]
            if not (limit := _OUTLIER_FACTOR * max(map(abs, bounds), default=0.0)):
                continue
            # A negative value among positive ones is a code for missing data, if the step has failed on it.
            if max(-low, high) > limit or (self.is_fault and low < 0 <= min(bounds) < max(bounds)):
                subject = f"Its input `{self.input_name(path)}`" if path else "It"
                return (
                    f"{subject} runs from {low:.4g} to {high:.4g}, and in earlier batches from {min(bounds):.3g} to "
                    f"{max(bounds):.3g}."
                )
        return None

    @property
    def has_new_shape(self) -> bool:
        """Whether the batch is larger in some dimension than the good ones, as at a new stage of a curriculum."""
        shapes = [{path: x.shape for path, x in _inputs(b).items()} for b in (self.batch, *self.history.good_batches)]
        return len(shapes) > 1 and shapes[0] not in shapes[1:] and all(other == shapes[1] for other in shapes[2:])

    def fastest_growing_gradients(self) -> tuple[tuple[str, ...], float]:
        """Return the parameters whose gradients grew most in the first sample with a rise, and the factor."""
        samples = [sample for sample in self.history.layers.samples if np.isfinite(sample.grad_norm).all()]
        calm = self.history.good_batches[-1].step if self.history.good_batches else -1
        before = [sample.grad_norm for sample in samples if sample.step <= calm][-5:]
        if before:
            usual = np.median(before, axis=0)
            chosen = np.flatnonzero(usual > 1e-4 * usual.max())
            for sample in samples:
                factors = sample.grad_norm[chosen] / usual[chosen]
                if sample.step > calm and factors.max(initial=0) > 3:
                    return self.history.names(chosen[np.argsort(-factors)[:3]]), float(factors.max())
        return (), 1.0


def _loss(outcome: Outcome | None) -> float | None:
    return None if outcome is None else outcome.loss if outcome.is_finite else math.inf


def _inputs(batch: Batch | None) -> dict[str, Tensor]:
    leaves = parse_batch(batch.recording.inputs).leaves() if batch and batch.recording else ()
    arrays = {path: leaf for path, leaf in leaves if isinstance(leaf, Tensor) or _is_float_array(leaf)}
    return {path: leaf if isinstance(leaf, Tensor) else torch.tensor(leaf) for path, leaf in arrays.items()}


def _is_float_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"


def _ranges(batch: Batch | None) -> dict[str, tuple[float, float]]:
    summaries = {path: summarize(path, x) for path, x in _inputs(batch).items() if x.is_floating_point()}
    return {path: (s.minimum or 0.0, s.maximum or 0.0) for path, s in summaries.items()}
