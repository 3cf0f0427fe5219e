"""Runs all passes of a step again, without its bad samples, once the update has shown that it is spoiled."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from surefoot._compat import grad_scaler
from surefoot._compat.graph import gradient_set_aside, leaves_of
from surefoot._dropping.gradient_edits import GradientEdits
from surefoot._dropping.redo import Redo, buffers_kept, gradients_zeroed, way_to_redo
from surefoot._dropping.search import SampleSearch
from surefoot._dropping.suspects import Memory
from surefoot._replay import RecordedStep, Replayer, ReplayRefused, Replays
from surefoot._replay.sandbox import gradients_enabled
from surefoot._state.components import TrainingComponents
from surefoot._state.modules import parameters_in
from surefoot._stats.finite import as_scalar
from surefoot._stats.pre_clip import PreClipMonitor
from surefoot._step import Drop, Finding, MicroBatch, StepState


class StepRepair:
    """All ranks call each method together. `rewind` puts the buffers back as the step found them."""

    def __init__(
        self,
        components: TrainingComponents,
        replayer: Replayer,
        memory: Memory,
        step: StepState,
        rewind: Callable[[], None],
    ) -> None:
        self._components, self._replayer, self._memory = components, replayer, memory
        self._step, self._rewind = step, rewind
        self._passes = step.passes
        self._ways: dict[int, RecordedStep] = {}
        self._drops: list[Drop | None] = []

    def _find_ways(self) -> dict[int, RecordedStep]:
        for index, each in enumerate(self._passes):
            way = each.drop.whole if each.drop else way_to_redo(each, each.recordings.get("loss"))
            if way is None or each.backward is None:
                return {}
            self._ways[index] = way
        return self._ways

    def fails_without_loss_scale(self, *, update_lands: bool) -> bool:
        """Return whether an overflow is more than a loss scale that is too high."""

        def question(replays: Replays) -> bool:
            bad = [index for index, each in enumerate(self._passes) if each.bad_value()]
            bad = bad or [index for index, each in enumerate(self._passes) if each.has_bad_gradients()][:1]
            return any(fails(replays, index) for index in bad if replays.steps and not replays.obstacle(index))

        def fails(replays: Replays, index: int) -> bool:
            is_rejected = self._passes[index].was_rejected()
            return is_rejected or not math.isfinite(replays.run(index, backward=True).grad_norm)

        def steps() -> dict[int, RecordedStep]:
            drops = (each.drop for each in self._passes)
            return {
                i: (drop and drop.rest) or way for (i, way), drop in zip(self._find_ways().items(), drops, strict=False)
            }

        return any(self._replayer.together(question, steps, update_lands=update_lands).values())

    def search(self, spike: Finding | None, tries: int) -> bool:
        """Return whether there is more to leave out, and something to keep."""

        def question(replays: Replays) -> list[bool | None]:
            """For each pass, whether it has more to do without, or None if that is all of it."""
            if obstacle := next(filter(None, map(replays.obstacle, replays.steps)), not replays.steps):
                raise ReplayRefused(obstacle)
            self._drops = [self._search(replays, index, spike, tries) for index in replays.steps]
            pairs = zip(self._drops, self._passes, strict=True)
            return [_news(drop, micro_batch.drop) for drop, micro_batch in pairs]

        with buffers_kept(self._components):
            self._rewind()
            answers = list(self._replayer.together(question, self._find_ways, update_lands=False).values())
        if not all(answer and len(answer) == len(self._passes) for answer in answers):
            return False
        by_pass = list(zip(*filter(None, answers), strict=True))
        if self._replayer.step_communicates:  # the ranks leave a pass out together
            for index in (index for index, each in enumerate(by_pass) if None in each):
                drop = self._drops[index] or Drop(harm="another rank's pass is not finite", whole=self._ways[index])
                self._drops[index], by_pass[index] = replace(drop, rest=None), (None,)
        outcomes = {outcome for each in by_pass for outcome in each}
        return outcomes not in ({False}, {None})

    def _search(self, replays: Replays, index: int, spike: Finding | None, tries: int) -> Drop | None:
        components, micro_batch = self._components, self._passes[index]
        search, earlier = SampleSearch(replays, index, components.buffers, self._memory), micro_batch.drop
        if earlier and earlier.rest is None:
            return earlier
        if spike is None:
            if self._replayer.step_communicates:
                return search.by_inputs()
            # Nearly always the passes with a bad loss are the only bad ones, so the others wait for a second try.
            if tries == 1 and not micro_batch.bad_value() and any(each.bad_value() for each in self._passes):
                return earlier
            return search.proven(earlier.samples if earlier else micro_batch.suspects)
        if components.ranks.rank not in spike.ranks or micro_batch is not self._step.micro_batches[spike.micro_batch]:
            return earlier
        outliers = spike.diagnosis.samples if spike.diagnosis else None
        if earlier and outliers:  # they were found among the kept samples
            outliers = earlier.samples + [earlier.kept[sample] for sample in outliers]
        return search.proven(outliers) if outliers and not self._replayer.step_communicates else search.left_out()

    def redo(
        self,
        optimizer: Optimizer | None,
        pre_clip: PreClipMonitor,
        edits: GradientEdits,
        after_passes: Callable[[StepState], object],
    ) -> bool:
        """Leave the gradients as the loop would have, had it never seen those samples. They are yet to be checked."""
        components, step = self._components, self._step
        self._rewind()
        components.drop_gradients()
        components.parallel.forget_first_step()
        settings, redo = components.parallel.sync_settings(), Redo(components, self._replayer)
        with gradients_enabled():
            for index, (micro_batch, drop) in enumerate(zip(self._passes, self._drops, strict=True)):
                with ExitStack() as until_done:
                    self._redo_pass(micro_batch, drop, self._ways[index], redo, pre_clip, until_done)
                if micro_batch is not self._passes[-1]:
                    _clip(micro_batch)
            components.parallel.sharding.set_sync_settings(settings[1])
            if optimizer:
                after_passes(step)
            scaler = components.scaler if isinstance(components.scaler, GradScaler) else None
            unscaled = [each for each in components.optimizers if scaler and grad_scaler.is_unscaled(scaler, each)]
            for each in unscaled:
                grad_scaler.check_again(scaler, each, unscale=True)
            for micro_batch in step.micro_batches[step.micro_batches.index(self._passes[-1]) :]:
                _clip(micro_batch)
            if optimizer:
                edits.clamp_again()
            if scaler and optimizer and optimizer not in unscaled:
                grad_scaler.check_again(scaler, optimizer, unscale=False)
        return True

    def _redo_pass(
        self,
        micro_batch: MicroBatch,
        drop: Drop | None,
        whole: RecordedStep,
        redo: Redo,
        pre_clip: PreClipMonitor,
        until_done: ExitStack,
    ) -> None:
        components, call, forward = self._components, micro_batch.backward, None
        assert call
        if drop is None or drop.rest:
            forward = redo.forward(drop.rest if drop and drop.rest else whole, call, until_done)
            root = forward.root
        elif components.parallel.sharded:
            until_done.enter_context(buffers_kept(components))
            root = redo.forward(whole, call, until_done).root
            until_done.enter_context(gradients_zeroed(components, root))
        else:
            root = redo.stand_in(components.leaves() if components.ranks.size > 1 else [], call)
        if not components.parallel.sharding.hides_gradients:  # another model has had this pass's gradients
            ours = set(map(id, [*components.leaves(), *parameters_in(components.model)]))
            for leaf in (leaf for leaf in leaves_of(root) if id(leaf) not in ours):
                until_done.enter_context(gradient_set_aside(leaf))

        backward = pre_clip.start(root, is_scaled=call.scale is not None)
        with backward.hook or ExitStack():
            call.run(root)
        backward.reached_parameters()
        pre_clip.measure(backward, self._step, micro_batch)
        pre_clip.catch_up()

        own_loss, recording = micro_batch.loss, micro_batch.recordings.get("loss")
        micro_batch.buffers = 0.0
        if forward:
            forward.show(call, recording)
            micro_batch.loss = as_scalar("loss", forward.loss)
        else:
            call.zero_loss(recording)
        if drop:
            micro_batch.do_without(drop, own_loss)
        elif self._replayer.step_communicates:  # another rank's samples had reached its values
            micro_batch.observed = []


def _news(drop: Drop | None, earlier: Drop | None) -> bool | None:
    if drop is None:
        return False
    return None if drop.rest is None else earlier is None or drop.samples != earlier.samples


def _clip(micro_batch: MicroBatch) -> None:
    for parameters, max_norm, norm, foreach in micro_batch.clippings:
        new: Any = nn.utils.clip_grad_norm_(parameters, max_norm, foreach=foreach)
        norm.data.copy_(new if type(new) is type(norm) else new.full_tensor())  # Accelerate gathers a sharded norm
