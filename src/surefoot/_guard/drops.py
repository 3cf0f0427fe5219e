"""Decides when a step does without its bad samples.

Until a run has had a fault, its passes are only noted, since its loop may deal with a NaN by itself. The first fault
is seen at the update, and the step is then run again. For a while after that, each pass is looked at as it runs.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim import Optimizer

from surefoot._checks.repairs import repairs_gradients
from surefoot._dropping import GradientEdits, LivePass, Memory, PassRepair, StepRepair
from surefoot._guard.actions import ActionRunner
from surefoot._guard.backup import StepBackup
from surefoot._guard.drop_reports import DropReports
from surefoot._guard.policy import WAITING_STEPS_PER_REPLAY
from surefoot._guard.state import GuardState
from surefoot._options import Options
from surefoot._patching import ignore
from surefoot._recording import recorder, updates_whatever_the_loss
from surefoot._state.buffers import SavedBuffers
from surefoot._state.components import TrainingComponents
from surefoot._state.optimizer import gradients_of, parameters_of
from surefoot._stats.pre_clip import PreClipMonitor
from surefoot._step import (
    ACCUMULATING,
    BAD_GRADIENT,
    MAX_MICRO_BATCHES,
    REJECTED,
    BackwardCall,
    Drop,
    Finding,
    MicroBatch,
    StepState,
)
from surefoot._tensors.scan import all_tensors_finite

#: For so many steps after a fault, each forward pass costs a sync.
_STEPS_ON_ALERT = 1000
#: With several ranks, to doubt a gradient costs a replay of each pass.
_STEPS_WITH_TRIALS = 20
#: How often a step may be run again, as for a bad loss, then bad gradients, then an outlier.
_MAX_REDOS = 3
#: A scaled gradient norm of this size is a sixtieth of the largest fp16 number.
_FAR_FROM_OVERFLOW = 1024


class Drops:
    """The methods that take a `LivePass` need no other rank, unless the model is sharded. The others need all."""

    def __init__(
        self,
        components: TrainingComponents,
        options: Options,
        state: GuardState,
        actions: ActionRunner,
        backup: StepBackup,
        pre_clip: PreClipMonitor,
    ) -> None:
        self._components, self._options, self._state = components, options, state
        self._actions, self._backup, self._pre_clip, self._replayer = actions, backup, pre_clip, state.replayer
        self._memory, self._edits = Memory(), GradientEdits(components)
        # A loop may edit each gradient just before its own update, and by then others have been applied.
        self._edits.is_unknown = components.optimizer_set is not None
        self.reports = DropReports(components, options, state, actions, self._memory)
        #: An adapter's correction of the gradients of a step that has been run again, before they are clipped.
        self.after_passes: Callable[[StepState], object] = ignore
        #: The steps until which forward passes, and also gradients, are looked at.
        self._heeds_until = self._doubts_until = 0
        #: The buffers after the latest pass, and the number of its step.
        self._buffers: SavedBuffers | None = None
        self._buffers_of = -1
        self._repair: PassRepair | None = None
        self._accumulates = False
        #: Takes back the losses that the loop has been given in advance.
        self._estimates = ExitStack()

    @property
    def running_drop(self) -> Drop | None:
        """What the backward pass that is running does without."""
        return self._repair.drop if self._repair else None

    def is_on_alert(self, step: StepState) -> bool:
        return step.number < self._heeds_until and self._may_search()

    def _may_search(self) -> bool:
        in_a_row = self._state.skips.in_a_row
        is_due = in_a_row <= self._options.max_consecutive_skips or in_a_row % WAITING_STEPS_PER_REPLAY == 0
        # Opacus adds up the gradient of each sample by itself.
        return is_due and not self._state.log.is_lost and not hasattr(self._components.leaves()[0], "grad_sample")

    def before_backward(self, step: StepState, live: LivePass) -> None:
        components, self._repair = self._components, None
        is_open = step.phase is ACCUMULATING and step.micro_batches[-1].gradients is None
        # ZeRO cannot run a step again, no loop can repair its gradients, and on the CPU a look is free.
        is_early = components.zero is not None and live.loss.is_cpu and not components.parallel.sharded
        if not (step.number < self._heeds_until or is_early) or step.phase is REJECTED or not self._may_search():
            return
        if self._replayer.step_communicates or (components.parallel.sharded and not is_open):
            return  # only at the update is it known that all ranks are here
        self._repair = repair = self._repair_of(step, live, step.micro_batches[-1] if is_open else MicroBatch())
        heeds_loss, is_on_alert = not self._actions.has_harmless_values, self.is_on_alert(step)
        doubts = is_on_alert and (step.number < self._doubts_until or not heeds_loss)
        look = partial(
            repair.before_backward, heeds_loss=heeds_loss, doubts_gradients=doubts, may_leave_out=is_on_alert
        )
        self._replayer.contained(look)

    def after_backward(self, step: StepState) -> None:
        if repair := self._repair:
            self._replayer.contained(repair.after_backward)
            has_others = self._accumulates or step.gradients is not None or self._components.ranks.size > 1
            self._replayer.contained(repair.show_loss, has_others and not self._state.skips.in_a_row)

    def pass_ended(self, step: StepState, live: LivePass) -> None:
        """Take in a pass that has given gradients to this guard's parameters."""
        micro_batch, repair, edits = step.micro_batches[-1], self._repair, self._edits
        settings = repair.call.sync_settings if repair else self._components.parallel.sync_settings()
        micro_batch.backward = BackwardCall(live.loss.detach(), live.scale, live.run, settings)
        micro_batch.input_shape, self._repair, step.redos = live.input_shape, None, 0
        is_bad = type(micro_batch.loss) is float and not math.isfinite(micro_batch.loss)
        if repair:
            repair.note(micro_batch)
            self._save_buffers(step)
        elif is_bad and not (self._actions.has_harmless_values or edits.is_unknown) and self._may_search():
            self._replayer.contained(self._estimate_loss, step, live, micro_batch)
        is_bad |= type(micro_batch.gradients) is float and not math.isfinite(micro_batch.gradients)
        if edits.updates_to_watch or (is_bad and not (micro_batch.drop or edits.is_unknown)):
            self._replayer.contained(edits.watch)
        edits.backward_ended()

    def _estimate_loss(self, step: StepState, live: LivePass, micro_batch: MicroBatch) -> None:
        """The loop may add up its loss before the update, at which the first bad samples are dropped."""
        self._pre_clip.catch_up()
        if micro_batch.has_bad_gradients() and updates_whatever_the_loss():
            may_land = not self._edits.can_be_repeated or self._optimizers_repair_gradients()
            self._repair_of(step, live, micro_batch).estimate_loss(self._estimates, update_lands=may_land)

    def _optimizers_repair_gradients(self) -> bool:
        components = self._components
        spoiled = [each for each in components.optimizers if not all_tensors_finite(gradients_of(parameters_of(each)))]
        return bool(spoiled) and all(repairs_gradients(components, each) for each in spoiled)

    def _repair_of(self, step: StepState, live: LivePass, micro_batch: MicroBatch) -> PassRepair:
        is_later = self._buffers and self._buffers_of == step.number and step.phase is ACCUMULATING
        rewind = self._buffers.restore if self._buffers and is_later else self._backup.restore_buffers
        recording = recorder.capture(live.loss) if self._components.keeps_recordings else None
        return PassRepair(self._components, self._replayer, self._memory, live, micro_batch, recording, rewind)

    def _save_buffers(self, step: StepState) -> None:
        self._buffers, self._buffers_of = self._buffers or SavedBuffers(self._components.model), step.number
        self._buffers.save()

    def redo(self, step: StepState, optimizer: Optimizer | None, finding: Finding | None) -> bool:
        """Run a step again without the samples behind a fault, a spike or, given neither, a scaler's overflow.

        Return whether that was done. If not, the step must not be applied, and may have lost its gradients.
        """
        spike = finding if finding and finding.kind == "spike" else None
        is_of_state = bool(finding and finding.diagnosis and finding.diagnosis.phase in ("parameter", "optimizer"))
        tries, step.redos = step.redos + 1, _MAX_REDOS  # a try that fails is the last
        if is_of_state or tries > _MAX_REDOS or not self._may_search():
            return False
        repair = StepRepair(self._components, self._replayer, self._memory, step, self._backup.restore_buffers)
        if finding is None and not repair.fails_without_loss_scale(update_lands=self._may_be_routine(step)):
            return False
        if not spike:
            is_of_buffer = finding and finding.diagnosis and finding.diagnosis.phase
            self._alert(step, doubts=not (self._has_bad_value(step) or is_of_buffer))
        if not (
            all(self._components.ranks.gather(self._can_redo(step, optimizer)).values()) and repair.search(spike, tries)
        ):
            return False
        self._estimates.close()
        self.reports.spike = spike or self.reports.spike
        is_done = self._replayer.contained(repair.redo, optimizer, self._pre_clip, self._edits, self.after_passes)
        self._save_buffers(step)
        self._edits.redone()
        step.clipped_gradients = None
        if not all(self._components.ranks.gather(is_done).values()):
            return False
        step.redos = tries
        return True

    def _may_be_routine(self, step: StepState) -> bool:
        """Return whether nothing speaks against a loss scale that is simply too high, which is worth no replay."""
        history, scaler = self._state.log.history, self._components.scaler
        usual = history[-1].grad_norm if history else 1.0
        if self.is_on_alert(step) or (usual and scaler and usual * scaler.get_scale() < _FAR_FROM_OVERFLOW):
            return False
        return not self._has_bad_value(step)

    def _has_bad_value(self, step: StepState) -> bool:
        return any(self._components.ranks.gather(any(each.bad_value() for each in step.micro_batches)).values())

    def _can_redo(self, step: StepState, optimizer: Optimizer | None) -> bool:
        components, parallel = self._components, self._components.parallel
        has_updated = step.updated or any(each() is not optimizer for each in step.requested)
        is_known = not (step.inherits_gradients or components.runs_in_graph) and self._edits.are_as_watched(optimizer)
        is_averaged = components.ranks.size == 1 or parallel.is_used
        is_whole = step.gradients is not None and len(step.micro_batches) < MAX_MICRO_BATCHES - 1
        return is_known and is_averaged and is_whole and parallel.can_repeat_passes() and not has_updated

    def _alert(self, step: StepState, *, doubts: bool) -> None:
        self._heeds_until = step.number + _STEPS_ON_ALERT
        if doubts:
            is_cheap = self._components.ranks.size == 1
            self._doubts_until = step.number + (_STEPS_ON_ALERT if is_cheap else _STEPS_WITH_TRIALS)

    def measure(self, step: StepState) -> dict[str, Any]:
        """Return the slots that tell all ranks of any drop, and how many samples there were."""
        self._estimates.close()
        slots = {"drops": 0, "rows": 0, "columns": 0}
        for each in step.micro_batches if step.phase is ACCUMULATING else ():
            slots["drops"] += each.drop is not None and each.gradients is not None and not each.drop.is_counted
            for name, size in zip(("rows", "columns"), each.input_shape, strict=False):
                slots[name] += size
        return slots

    def settle(self, step: StepState, slots: dict[str, Any], *, is_applied: bool) -> Finding | None:
        """Take in a step that has come to its update. Return a fault, or else what it is applied without."""
        self._edits.stop()
        self._accumulates = len(step.micro_batches) > 1
        self.reports.count_rows(slots["rows"], slots["columns"])
        if not (slots["drops"] and is_applied):
            self.reports.spike = None
            return None
        finding = self.reports.finding_for(step)
        if finding.kind == "fault":
            self._alert(step, doubts=finding.harm == BAD_GRADIENT)
        return finding

    def close(self) -> None:
        self._edits.stop()
        self._repair, self.after_passes = None, ignore
