"""The Trainer counts a step's labels before its first pass, so the count includes those of dropped samples."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from surefoot._diagnosis.batch_dim import Layout
from surefoot._diagnosis.sample_search import Selection
from surefoot._guard import StepController
from surefoot._replay import RecordedStep, Replays
from surefoot._step import MicroBatch, StepState
from surefoot._tensors.scan import DeferredScalar, add
from surefoot.integrations.huggingface._trainer import muted, training_loss

_IGNORED = -100


class TokenCount:
    """Scales a step's gradients to what they would be with the right count. All ranks call it together."""

    def __init__(self, trainer: Any, controller: StepController) -> None:
        self._trainer, self._controller = trainer, controller
        #: The current step's `num_items_in_batch`.
        self.total: Any = None
        #: Whether the loss is divided by it. A model may take the argument and ignore it.
        self._is_used: bool | None = None

    def correct(self, step: StepState) -> DeferredScalar:
        """Call it after the last backward pass. Return what the step's loss is too low by."""
        components = self._controller.components
        # Ranks that each have their own count have averaged their gradients by now.
        is_shared = components.ranks.size == 1 or getattr(self._trainer.args, "average_tokens_across_devices", False)
        if self.total is None or components.zero or self._is_used is False or not is_shared:
            return 0.0
        passes = step.passes
        if components.ranks.size == 1 and not any(each.drop for each in passes):
            return 0.0
        # A causal model has no target at the first position, which some versions of the Trainer leave out.
        own = [sum(_labels(each, first, kept=kept) for each in passes) for first in (0, 1) for kept in (False, True)]
        means = components.ranks.mean([float(count) for count in own])
        total = float(self.total) / components.ranks.size
        whole, kept = min(means[:2], means[2:], key=lambda pair: abs(pair[0] - total))
        if 0 < kept < whole and self._is_used is None:
            self._is_used = self._divides_loss(passes)
        if not (0 < kept < whole and self._is_used):
            return 0.0
        with torch.no_grad():
            for gradient in components.gradients():
                gradient.mul_(whole / kept)
        return add([each.loss for each in passes if each.loss is not None]) * (whole / kept - 1)

    def _divides_loss(self, passes: list[MicroBatch]) -> bool:
        trainer = self._trainer

        def with_count(micro_batch: MicroBatch, factor: int) -> RecordedStep:
            assert micro_batch.batch
            inputs, drop = micro_batch.batch.recover(), micro_batch.drop

            def loss_fn(_: object, batch: Any) -> torch.Tensor:
                with muted(trainer):
                    return training_loss(trainer, trainer.model, batch, self.total * factor)

            step = RecordedStep(inputs, loss_fn, micro_batch.batch.rng_state)
            return step.part(Selection(Layout(len(inputs["labels"]), (0,)), drop.kept)) if drop else step

        def steps() -> dict[int, RecordedStep]:
            kept = next(each for each in passes if not each.drop or each.drop.rest)
            return {factor: with_count(kept, factor) for factor in (1, 2)}

        def question(replays: Replays) -> bool:
            return math.isclose(replays.run(1).loss, 2 * replays.run(2).loss, rel_tol=0.1)

        return any(self._controller.state.replayer.together(question, steps, update_lands=False).values())


def _labels(micro_batch: MicroBatch, first: int, *, kept: bool) -> int:
    inputs = micro_batch.batch and micro_batch.batch.recover()
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    if not isinstance(labels, torch.Tensor) or labels.dim() < 2:
        return 0
    if kept and (drop := micro_batch.drop):
        labels = labels[drop.kept if drop.rest and drop.layout.size == len(labels) else []]
    return int((labels[:, first:] != _IGNORED).sum())
