"""What happens in each phase of a step. `boundaries.py` decides when one begins and ends.

IDLE -> ACCUMULATING -> UPDATING -> APPLIED -> IDLE
             |              |
             +--------------+-----> REJECTED -> IDLE
"""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol
from weakref import ref

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from surefoot._checks import When, nonfinite
from surefoot._checks.history import History
from surefoot._guard.actions import ActionRunner
from surefoot._guard.backup import StepBackup
from surefoot._guard.buffer_repairs import BufferRepairs
from surefoot._guard.drops import Drops
from surefoot._guard.lone_steps import LoneSteps
from surefoot._guard.policy import Decision
from surefoot._guard.state import GuardState
from surefoot._guard.usage_warnings import UsageWarnings
from surefoot._options import Options
from surefoot._patching import ignore
from surefoot._recording import recorder
from surefoot._records import StepMetrics
from surefoot._state.components import TrainingComponents
from surefoot._stats.finite import FiniteMonitor
from surefoot._stats.pre_clip import PreClipMonitor
from surefoot._step import (
    ACCUMULATING,
    APPLIED,
    IDLE,
    MAX_MICRO_BATCHES,
    REJECTED,
    UPDATING,
    Finding,
    MicroBatch,
    Risk,
    StepState,
    StepStats,
)

# Past this size a step lets go of its oldest batches, and a fault in one of those is not replayed.
_MAX_KEPT_BYTES = 64 * 2**20
_BIASED = "The model learns less about such rows than the data would teach it."


class Follower(Protocol):
    """`surefoot preflight` keeps some of a run's passes, and may end the process after an update."""

    def pass_ended(self, step: StepState) -> None: ...
    def update_ended(self, step: StepState) -> None: ...
    def closing(self) -> None: ...


class Phases:
    """Holds the current step, or while the phase is IDLE the latest. Nothing else changes its phase."""

    def __init__(self, components: TrainingComponents, options: Options) -> None:
        self.components, self.options = components, options
        components.replays_steps = options.record and options.replays > 0
        components.keeps_recordings = options.record
        self.state = GuardState(components, options)
        self.checks = self.state.checks
        self.actions = ActionRunner(components, options, self.state)
        self.warnings = UsageWarnings(components, options)
        self.backup = StepBackup(components)
        self._buffers = BufferRepairs(components.buffers, options, self.actions)
        self.lone = LoneSteps(components, options, self.state)
        self.pre_clip = PreClipMonitor(components)
        self.finite = FiniteMonitor(components)
        parts = self.state, self.actions, self.backup, self.pre_clip
        self.drops = Drops(components, options, *parts) if options.drop_samples else None
        #: What the update that is being checked does without.
        self._dropped: Finding | None = None
        self.step = StepState(0, IDLE)
        self.follower: Follower | None = None
        #: Is shown a step that is being rejected, before its gradients are dropped.
        self.on_rejection: Callable[[StepState], None] = ignore
        #: The thread that trains, and whether its model was in evaluation mode at the last update.
        self.thread, self.trains_in_eval_mode = threading.get_ident(), False
        #: Raises an error that was withheld in this step, if an optimizer without a guard would apply its gradients.
        self.withheld_error: RemovableHandle | None = None
        #: Whether one update lands before the next loss of the same step is known, as in a GAN, so that it must be
        #: copied first. With several optimizers that is assumed until a step has shown otherwise.
        self._interleaves: bool | None = False if components.has_one_optimizer else None
        #: The decision on a rejected step, where the rejection came from it.
        self._decision: Decision | None = None
        #: Spikes and bad values whose update is going ahead. They are reported once that has turned out finite.
        self._pending: list[tuple[Finding, Decision]] = []

    def begin(self, *, delimited: bool, exact: bool) -> None:
        """`exact` says that no forward pass has run yet. Otherwise the buffers from the last step's end must do."""
        ranks = self.components.ranks
        if ranks.size > 1:
            self.components.refuse_join()
        is_with_all_ranks = ranks.size == 1 or (delimited and ranks.are_connected)  # one may call its model alone
        if is_with_all_ranks and (self.state.recovery or self.state.unseen):
            self.actions.prepare_step()
        if exact:
            self.backup.save(exact=True)
        self.components.has_static_gradients = True
        self.step = StepState(self.state.counts["steps"], ACCUMULATING, delimited, micro_batches=[MicroBatch()])

    def accumulate_again(self) -> None:
        """Start on the passes of the step's next update, or of the next call of a closure."""
        step = self.step
        step.enter(ACCUMULATING)
        step.micro_batches, step.gradients = [step.micro_batches[-1].following(step.batch)], None

    def limit_memory(self) -> None:
        """Call before a further micro-batch, whose batch the loop holds in any case."""
        micro_batches = self.step.micro_batches
        del micro_batches[: -MAX_MICRO_BATCHES + 1]
        self.actions.forget_last_good_batch(larger_than=_MAX_KEPT_BYTES)
        each = micro_batches[-1].nbytes()
        if each and (oldest := len(micro_batches) - 1 - _MAX_KEPT_BYTES // each) >= 0:
            micro_batches[oldest].forget_inputs()

    def check_forward(self, *, ends: bool = False, final: bool = False) -> None:
        """Check the passes so far. `ends` says that the step does, and `final` that its gradients are left over."""
        step = self.step
        if step.phase is not ACCUMULATING:
            return
        if self.lone.is_alone(step, updates=False):
            self.interrupted()
            return
        harmless = self._check(None, self.checks.history_of(None), ends=ends, final=final)[1]
        if ends and harmless and self.actions.is_new_warning(harmless):
            self.actions.carry_out(step, *self.actions.consider(step, harmless))
        self.undo_if_rejected()

    def check_update(self, optimizer: Optimizer, *, overflow: bool = False) -> bool:
        """Return whether the update may go ahead. This is the step's one sync and one collective."""
        step, key = self.step, ref(optimizer)
        if self.components.ranks.size > 1 and self.lone.is_alone(step, updates=True):
            return self._check_alone(optimizer, overflow=overflow)
        history = self.checks.history_of(optimizer)
        is_first_call = key not in step.requested  # a closure may be called many times
        if step.phase is not REJECTED:
            if step.updated and (step.phase is ACCUMULATING or key in step.updated):
                self._interleaves = not self.components.optimizer_set
            if self.components.optimizer_set:
                history.layers.used_gradients = self.components.used_gradients
            stats, harmless = self._check(optimizer, history, overflow=overflow)
            self.components.masks.has_been_checked = True
        step.requested += [key] * is_first_call
        if step.phase is not REJECTED:
            step.enter(APPLIED if stats.overflow else UPDATING)
            if harmless and not stats.overflow and self.actions.is_new_warning(harmless):
                self._pending.append(self.actions.consider(step, harmless))
            for found in self.checks.before_update(step, history) if is_first_call else ():
                if self._respond(found):
                    step.enter(ACCUMULATING)
                    step.requested, step.metrics, self._pending = [], None, []
                    return self.check_update(optimizer)
        if self._dropped:
            self._report_drop(self._dropped)
        if step.phase is REJECTED:
            self.backup.withhold_gradients()
        elif step.phase is UPDATING and step.delimited and self._interleaves is not False:
            self.backup.save_update(optimizer)
        elif step.phase is UPDATING and stats.risk is Risk.HIGH:
            self.backup.save_update(optimizer, "cpu")
        return step.phase is not REJECTED

    def redo_overflow(self, optimizer: Optimizer) -> bool:
        """Return whether a step whose update its scaler has dropped now has new gradients, without some samples."""
        step = self.step
        if not self.drops or step.phase is not ACCUMULATING or self.lone.is_alone(step, updates=True):
            return False
        self.pre_clip.catch_up()
        return self.drops.redo(step, optimizer, None)

    def finish_update(self, optimizer: Optimizer) -> None:
        """Scan the results of an update that was not sure to stay finite, and leave the model clean."""
        step, key = self.step, ref(optimizer)
        pending, self._pending = self._pending, []
        if step.phase is UPDATING and step.stats:
            history = self.checks.histories[key]
            suspicious = step.stats.risk is not Risk.NONE and self.finite.update_is_suspicious(optimizer)
            if suspicious and (found := self.checks.run(When.RESULT_NOT_FINITE, step, history)):
                self._reject(found[0])
            else:
                self.finite.mark_state_verified(optimizer)
                for each in pending:
                    self.actions.carry_out(step, *each)
                step.enter(APPLIED)
                step.updated += [key] * (key not in step.updated)
                if (
                    self._interleaves is None
                    and step.delimited
                    and len(step.updated) == len(self.components.optimizers)
                ):
                    self._interleaves = False
                if self.warnings.without_loss is not None:
                    self.warnings.note_update(step)
                history.contained(history.note_update, step, self.state.lr_backoff.applied)
        if not self.state.log.has_updated:
            self.state.log.note_update(landed=key in step.updated and not step.rejection)
        if step.rejection:
            self.undo_if_rejected()
            self.backup.leave_zero_gradients()

    def abandon_update(self) -> None:
        """The update has raised. It is over and is not counted, in case the loop catches the error and goes on."""
        self.backup.return_gradients()
        self.interrupted()
        if self.step.phase is UPDATING:
            self.step.enter(APPLIED)
            self._pending = []
            if not self.step.delimited:
                recorder.restart()

    def end(self) -> None:
        step, state = self.step, self.state
        if step.phase is UPDATING:  # the guard is closed from inside a hook or a closure
            self.abandon_update()
        if step.phase is IDLE:
            return
        if step.phase is REJECTED:
            if not step.decided:
                self.undo_if_rejected()
            if step.delimited:
                self.backup.restore_all()
        was_exact = self.backup.is_exact
        step.enter(IDLE)
        self.backup.release()
        if self.withheld_error:
            self.forget_withheld_error()
        state.counts["steps"] = max(state.counts["steps"], step.number + 1)
        if step.updated and not step.rejection:
            state.log.updates += 1
            self.actions.count_update(step)
        elif not (step.requested or step.rejection) and step.metrics and step.metrics.loss is not None:
            state.skips.in_a_row = 0
        for recording in step.micro_batches[-1].recordings.values() if step.micro_batches else ():
            recording.outlive_step(self.components.owns)
        step.micro_batches, step.gradients = [], None
        if not (was_exact or step.rejection):
            self.backup.save(exact=False)

    def interrupted(self) -> None:
        """Leave the model clean for a checkpoint that is saved on Ctrl-C. It waits for no other rank."""
        self.state.lr_backoff.release()
        phase = self.step.phase
        if phase is REJECTED or (phase is not IDLE and self.components.buffers.newly_nonfinite()):
            self.backup.restore_model()

    def undo_if_rejected(self) -> None:
        """Undo a rejected step as far as it has run, and the first time also explain it and apply the policy."""
        step = self.step
        if step.phase is not REJECTED or step.rejection is None:
            return
        self.backup.restore_model()
        self.forget_withheld_error()
        if step.decided:
            return
        if any(map(self.backup.covers, step.requested)):
            self.components.parallel.sharding.copy_weights_to_model()
        finding, decision = step.rejection, self._decision
        if decision is None:
            finding, decision = self.actions.consider(step, nonfinite.with_damage(self.components, finding))
        if step.delimited and not self.actions.can_rewind_rng(step, finding):
            self.backup.rng_state = None
        step.rejection, step.decided = finding, True
        self.state.counts["steps"] = max(self.state.counts["steps"], step.number + 1)
        self.actions.carry_out(step, finding, decision)
        if decision.rollback:  # the rest of the iteration must not move a state that has just been restored
            self.backup.save_after_rollback()

    def forget_withheld_error(self) -> None:
        if self.withheld_error:
            self.withheld_error.remove()
            self.withheld_error = None

    def _check(
        self,
        optimizer: Optimizer | None,
        history: History,
        *,
        overflow: bool = False,
        ends: bool = False,
        final: bool = False,
    ) -> tuple[StepStats, Finding | None]:
        """Read the step's numbers, and reject it if it is a fault. Return them, and a bad value that does no harm."""
        step, drops = self.step, self.drops
        is_followed = optimizer is not None and ref(optimizer) not in step.requested
        slots = self._measure(optimizer, overflow)
        if drops and optimizer:
            slots |= drops.measure(step)
        slots = self.components.ranks.mean(slots | history.measure() if is_followed else slots)
        step.stats = stats = self.finite.judge(step, optimizer, slots, final=final)
        finding, is_fault = None, False
        if stats.suspicious or stats.has_bad_value or stats.overflow:
            repaired = self._buffers.repair(step, stats)
            finding = next(iter(self.checks.run(When.NOT_FINITE, step, history)), None)
            is_fault = finding is not None and finding.kind == "fault" and not self._is_routine_overflow(finding, stats)
            may_redo = (is_fault or stats.overflow) and not ends and step.phase is ACCUMULATING
            if drops and may_redo and drops.redo(step, optimizer, finding if is_fault else None):
                return self._check(optimizer, history, overflow=overflow)
            if (stats.suspicious or stats.has_bad_value) and not is_fault:
                step.stats = stats = stats._replace(metrics=_finite_part(stats))
                self._buffers.warn(step, repaired)
        if drops and optimizer and (dropped := drops.settle(step, slots, is_applied=not (is_fault or stats.overflow))):
            if dropped.dropped:
                self._dropped = dropped if is_followed else None
            else:
                finding, is_fault = dropped, True
        if optimizer and is_followed:
            history.note_stats(optimizer, stats.metrics, slots, is_fault=is_fault)
        if step.metrics and step.metrics.lr is not None:
            step.metrics = step.metrics._replace(loss=stats.metrics.loss) if slots["observed_losses"] else step.metrics
        elif optimizer is None or self.components.has_one_optimizer or self.state.follows(optimizer):
            step.metrics = stats.metrics
        if finding and is_fault:
            self._reject(finding)
        return stats, finding if finding and finding.kind == "warning" else None

    def _measure(self, optimizer: Optimizer | None, overflow: bool) -> dict[str, Any]:
        if self.pre_clip.waiting:
            self.pre_clip.catch_up()
        self.step.micro_batches[-1].flags += recorder.take_flags()
        return self.finite.measure(self.step, optimizer, overflow)

    def _is_routine_overflow(self, finding: Finding, stats: StepStats) -> bool:
        """If the scale were kept after such a step, as after a fault, it would never fall to one that works."""
        if not stats.overflow or stats.suspicious or self.options.on_fault == "stop":
            return False
        return stats.scale > self.options.min_scale and self.actions.is_plain_overflow(self.step, finding)

    def _respond(self, found: Finding) -> bool:
        """Act on what a check has found before an update that is no fault. Return whether the step was run again."""
        finding, decision = self.actions.consider(self.step, found)
        if decision.action == "skip":
            if self.drops and self.drops.redo(self.step, self.step.optimizer, finding):
                return True
            self._reject(finding, decision)
        elif found.kind == "spike" and found.harmful:
            self._pending.append((finding, decision))
        else:
            self.actions.carry_out(self.step, finding, decision)
        return False

    def _report_drop(self, finding: Finding) -> None:
        self._dropped = None
        if self.drops and self.step.phase is UPDATING:
            self.actions.carry_out(self.step.before_drops(), finding, Decision("drop"))
            if warning := self.drops.reports.take_warning():
                self.actions.carry_out(self.step, warning, Decision("warn", _BIASED))

    def _check_alone(self, optimizer: Optimizer, *, overflow: bool) -> bool:
        """Check a step that the other ranks do not take, and forget it."""
        step = self.step
        step.micro_batches = step.micro_batches or [MicroBatch()]
        with self.components.ranks.alone():
            slots = self.components.ranks.mean(self._measure(optimizer, overflow))
            step.stats = self.finite.judge(step, optimizer, slots, final=False)
            found = self.checks.run(When.NOT_FINITE, step, self.checks.history_of(optimizer))
            if step.passes and all(each.drop and each.drop.rest is None for each in step.passes):
                found.append(Finding(kind="fault", harm="none of its micro-batches is finite"))
            if fault := next((finding for finding in found if finding.kind == "fault"), None):
                self.backup.restore_model()
                self.backup.withhold_gradients()
            self.lone.report(step, fault)
        self.step = StepState(step.number, IDLE, rejection=fault)
        self.forget_withheld_error()
        self.backup.save(exact=False)
        return fault is None

    def _reject(self, finding: Finding, decision: Decision | None = None) -> None:
        step = self.step
        step.rejection, self._decision = (
            replace(finding, applied=not all(map(self.backup.covers, step.updated))),
            decision,
        )
        if self.drops and finding.kind == "fault":
            step.micro_batches = step.before_drops().micro_batches
        step.enter(REJECTED)
        self.on_rejection(step)


def _finite_part(stats: StepStats) -> StepMetrics:
    """Return a step's metrics without the bad values that have done no harm, since they say nothing of the run."""
    step, loss, norm, lr = stats.metrics
    norms = (each for each in (norm, stats.applied_norm) if each is not None and math.isfinite(each))
    return StepMetrics(step, loss if math.isfinite(loss or 0) else None, norm and next(norms, None), lr)
