"""The life of a step. Adapters report events here, and nothing else writes a step's state.

    IDLE -> ACCUMULATING -> UPDATING -> APPLIED -> IDLE
                 |              |
                 +--------------+-----> REJECTED -> IDLE

An adapter that has the batches calls `batch_started` and `batch_ended` around each, and the step lasts until an
iteration has called an optimizer. Without one, a step runs from a forward pass to the next update.
"""

import math
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot._diagnosis import suspects_of
from surefoot._guard.actions import ActionRunner
from surefoot._guard.backup import StepBackup
from surefoot._guard.lone_steps import LoneSteps
from surefoot._guard.policy import Decision
from surefoot._guard.state import GuardState
from surefoot._guard.usage_warnings import UsageWarnings
from surefoot._guard.withheld_errors import raise_at_unguarded_update
from surefoot._monitors import locate
from surefoot._monitors.finite import FiniteMonitor, StepStats, as_scalar
from surefoot._monitors.pre_clip import BackwardPass, PreClipMonitor
from surefoot._monitors.update_risk import Risk
from surefoot._options import Options
from surefoot._patching import own_calls
from surefoot._recording import Recording, is_handled, recorder
from surefoot._records import StepMetrics
from surefoot._state.batch import KeptBatch
from surefoot._state.components import TrainingComponents
from surefoot._state.modules import parameters_in
from surefoot._step import Finding, MicroBatch, Phase, StepState
from surefoot._tensors.losses import LossFunction

# A step ends after this many micro-batches, even if no optimizer has stepped.
_MAX_MICRO_BATCHES = 1024
# Past this size a step lets go of its oldest batches, and a fault in one of those is not replayed.
_MAX_KEPT_BYTES = 64 * 2**20


class StepController:
    """Follows one run. With several ranks, all of them must report the same updates and the same ends of data."""

    def __init__(self, components: TrainingComponents, options: Options) -> None:
        self.components, self.options = components, options
        self.state = GuardState(components, options)
        self.actions = ActionRunner(components, options, self.state)
        self.investigator = self.actions.investigator
        self.warnings = UsageWarnings(components, options)
        self._finite = FiniteMonitor(components)
        self._backup = StepBackup(components)
        self._lone = LoneSteps(components, options, self.state)
        #: The current step, or while the phase is IDLE the latest.
        self.step = StepState(0, Phase.IDLE)
        #: An adapter turns this off where a recorded call cannot be made again.
        self.keeps_recordings = options.record
        self._latest_batch: KeptBatch | None = None
        self._pre_clip = PreClipMonitor(components)
        #: The thread that trains. Backward passes on others are of other models.
        self.thread = threading.get_ident()
        self._withheld_errors = ExitStack()
        #: The risk of the update that is running.
        self._risk = Risk.NONE
        #: Whether one update lands before the next loss of the same step is known, as in a GAN, so that it must be
        #: copied first. With several optimizers that is assumed until a step has shown otherwise.
        self._interleaves: bool | None = None if len(components.optimizers) > 1 else False
        #: The decision on a rejected step, where the rejection came from it.
        self._decision: Decision | None = None
        #: A spike or a bad value whose update is going ahead. It is reported once that has turned out finite.
        self._pending: list[tuple[Finding, Decision]] = []
        #: A bad value that the latest check has found harmless.
        self._harmless: Finding | None = None
        self._trains_in_eval_mode = self.closed = False

    @property
    def skipped(self) -> bool:
        return self.step.rejection is not None

    @property
    def replaying(self) -> bool:
        return self.actions.diagnoser.replaying

    @property
    def in_step(self) -> bool:
        return self.step.phase is not Phase.IDLE

    @property
    def learning_rate(self) -> float | None:
        """The first parameter group's learning rate in the latest step, as lowered after a rollback."""
        return self.step.metrics.lr if self.step.metrics else None

    def raise_if_stopped(self) -> None:
        self.state.raise_if_stopped()

    # Events from an adapter that has the batches.

    def run_started(self, step: int, wrapped: nn.Module, *, first_number: int = 0, tokenizer: Any = None) -> None:
        """`step` steps are done, `wrapped` is the model inside DDP, and the framework counts from `first_number`."""
        self.state.next_step, self.state.log.first_number = step, first_number
        self.actions.diagnoser.rows.tokenizer = tokenizer
        self.components.owns(wrapped)

    def batch_started(self, batch: Any, loss_fn: LossFunction | None = None) -> KeptBatch:
        """`loss_fn(model, batch)`, if given, computes the batch's loss again in a replay."""
        if self.closed:
            raise RuntimeError("this guard is closed, or a newer one has taken over its optimizer")
        with recorder.paused():
            if self.step.batch or not self.step.delimited:
                self.loop_left()
            if begins := self.step.phase is Phase.IDLE:
                self.state.raise_if_stopped()
                self._begin(delimited=True, exact=True)
                self.state.raise_if_stopped()
            step, self.thread = self.step, threading.get_ident()
            step.batch = self._latest_batch = KeptBatch(batch, self._latest_batch)
            if begins:
                self._backup.rng_state = step.batch.rng_state
                step.micro_batches.clear()
            else:
                self._limit_memory()
            step.micro_batches.append(MicroBatch(step.batch, loss_fn))
            recorder.restart(batch)
            return step.batch

    def batch_replaced(self, batch: Any) -> None:
        """The loss will be computed from this batch, which was made from the one that started."""
        with recorder.paused():
            if self.step.batch:
                self.step.batch = self.step.micro_batches[-1].batch = KeptBatch(batch, self._latest_batch)
                self._latest_batch = self.step.batch
                recorder.restart(batch)

    def evaluation_failed(self, harm: str, recording: Recording) -> None:
        """A value that was computed outside the model, under evaluation, is NaN."""
        with recorder.paused():
            self.actions.warn_of_evaluation(harm, recording)

    def batch_ended(self) -> None:
        """End the step too, unless gradients are accumulating. `raise_if_stopped` comes next."""
        with recorder.paused():
            self._end_batch(check=self.components.reads_are_free())

    def data_ended(self) -> None:
        """End a step that the data has cut short."""
        with recorder.paused():
            self.warnings.check_optimizers()
            if self.step.delimited and self.step.phase is not Phase.IDLE:
                self._check_forward(ends=True, final=True)
                self._end()

    def model_needed(self) -> None:
        """Leave the model clean between two micro-batches, where a framework validates or saves."""
        with recorder.paused():
            if self.step.delimited and self.step.phase is not Phase.IDLE and not self.step.batch:
                self._check_forward()
                self._undo_if_rejected()

    def loop_left(self) -> None:
        """Wind up after a `break` or an exception, which other ranks may not have had. A stop is raised later."""
        step, alone = self.step, self.components.ranks.size == 1
        if step.phase is Phase.IDLE:
            return
        with recorder.paused():
            step.decided |= step.phase is Phase.REJECTED and not alone  # deciding would wait for the other ranks
            if not step.delimited:
                self._end_undelimited()
            elif alone or step.requested:
                self._end_batch(check=alone)
            else:
                step.batch = None
                self.interrupted()
            if step.phase is Phase.REJECTED:
                self._end()

    # Events from the hooks and the recorder.

    def module_called(self, module: nn.Module) -> bool:
        self._module_called(module)
        return self.components.owns(module)

    calls_its_model = False

    def _module_called(self, module: nn.Module) -> None:
        step, trains = self.step, torch.is_grad_enabled()
        if own_calls.depth or not (module.training or self._trains_in_eval_mode) or not self.components.owns(module):
            return
        if step.phase is Phase.IDLE:
            # Without gradients too, a module in training mode writes its buffers. One rank may make that call alone.
            if trains or (module.training and self.components.ranks.size == 1):
                self._accumulate(exact=True)
        elif trains and step.phase is not Phase.ACCUMULATING:
            if not step.delimited:
                self._accumulate(exact=True)
        elif trains and step.micro_batches[-1].gradients is not None:
            self._next_micro_batch()
        elif trains and step.gradients is None and not self._backup.is_exact:  # an observed value began the step
            self._backup.save(exact=True)

    def module_evaluated(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not (module.training or own_calls.depth) and self.components.owns(module):
            self.actions.check_evaluation(module, args, kwargs, output)

    def observed(self, name: str, value: Any) -> None:
        with recorder.paused():
            scalar = as_scalar(name, value)
            # What comes after a skipped update belongs to the skipped step.
            if own_calls.depth or self.closed or (self.step.phase is Phase.REJECTED and self._backup.is_exact):
                return
            micro_batch = self._accumulate()
            micro_batch.observed.append((name, scalar))
            if name not in micro_batch.recordings:
                self._keep_recording(micro_batch, name, value)

    def backward_started(self, root: Tensor | None, *, is_scaled: bool) -> BackwardPass:
        backward = self._pre_clip.start(root, is_scaled=is_scaled)
        if self.components.ranks.size > 1 and (
            self.step.phase is not Phase.ACCUMULATING or self.step.gradients is None
        ):
            self._lone.first_backward_starting()
        self.investigator.backward_starting(root)
        return backward

    def backward_ended(self, backward: BackwardPass, loss: Tensor | None) -> None:
        """`loss` is what the pass started from, if that was one number, without the loss scale."""
        if not backward.reached_parameters():
            return
        self.warnings.note_backward_pass()
        micro_batch, step = self._accumulate(), self.step
        if backward.starts_afresh:
            self._forget_cleared_passes()
        if step.gradients is None:
            step.inherits_gradients = not (backward.starts_afresh or self.components.parallel.sharding.hides_gradients)
        backward.continue_from(step.gradients)
        if micro_batch.gradients is not None:
            micro_batch = self._next_micro_batch()
        micro_batch.gradients = 0.0
        self._pre_clip.measure(backward, partial(setattr, micro_batch, "gradients"))
        if loss is not None:
            micro_batch.loss = as_scalar("loss", loss)
            self._keep_recording(micro_batch, "loss", loss)

    def gradients_normed(self, gradients: list[Tensor], norm: Tensor) -> None:
        """Gradient clipping has computed a norm. A loop that does so is spared one read of its gradients."""
        self._pre_clip.take_norm(gradients, norm)

    def closure_returned(self, loss: Any) -> None:
        if isinstance(loss, (Tensor, float)) and self.step.gradients is None:
            self._accumulate().loss = as_scalar("loss", loss)

    def invalid_argument(self, error: Exception, recording: Recording) -> bool:
        """Take an error that a bad value has caused for a fault, if this is a training step that may be skipped."""
        if own_calls.depth or self.options.on_fault == "stop" or not torch.is_grad_enabled():
            return False
        between_batches = self.step.delimited and self.step.batch is None
        if between_batches or not (self._trains_in_eval_mode or self.components.is_training()):
            return False
        if not self._is_ours(recording) or is_handled(error):
            return False
        micro_batch = self._accumulate()
        if micro_batch.error is None:
            micro_batch.error = error.with_traceback(None)
            micro_batch.recordings["error"] = recording
            self._withhold(error)
        return True

    def clipping_failed(self, error: Exception, gradients: Any) -> bool:
        """Return whether training can go on, since these non-finite gradients are of a step that will be skipped."""
        ours = set(map(id, self.components.gradients()))
        if self.options.on_fault == "stop" or not isinstance(gradients, list) or ours.isdisjoint(map(id, gradients)):
            return False
        if is_handled(error):
            return False
        self._withhold(error)
        return True

    def raised(self, error: BaseException, recording: Recording | None, *, ends_run: bool = False) -> None:
        """Explain an error that is on its way to the user, if it comes from a NaN. The loop may yet catch it."""
        if own_calls.depth:
            return
        with recorder.paused():
            if not isinstance(error, Exception):
                self.interrupted()
            elif self.step.phase is not Phase.REJECTED and (suspects := suspects_of(error)) is not None:
                self.interrupted()
                recordings = filter(None, [recording, *map(recorder.capture, suspects)])
                ours = list(filter(self._is_ours, recordings))
                self.actions.explain_error(self.step, error, ours, may_go_on=not (ends_run or suspects))
                if hasattr(error, "surefoot_incident"):  # a loop that catches it starts afresh
                    recorder.restart()

    def interrupted(self) -> None:
        """Leave the model clean for a checkpoint that is saved on Ctrl-C. It waits for no other rank."""
        self.state.lr_backoff.release()
        phase = self.step.phase
        if phase is Phase.REJECTED or (phase is not Phase.IDLE and self.components.buffers.newly_nonfinite()):
            self._backup.restore_model()

    def update_started(self, optimizer: Optimizer, *, has_closure: bool, moves_weights_first: bool) -> None:
        """`moves_weights_first` is for LBFGS and SAM, which change the weights between two calls of a closure."""
        step = self.step
        self.warnings.note_step()
        self.thread = threading.get_ident()
        self._trains_in_eval_mode = not self.components.is_training()
        if not step.delimited and (step.has_requested(optimizer) or (has_closure and step.requested)):
            self._end()
        if self.step.phase is Phase.IDLE:
            self._begin(delimited=False, exact=has_closure)
        if not self.step.delimited:
            is_first = self.components.ranks.size > 1 and not self.step.requested
            if is_first and not self._lone.is_alone(self.step, updates=True, awaits_closure=has_closure):
                self.actions.prepare_step()
            self.state.raise_if_stopped()
        if moves_weights_first and self.step.phase is not Phase.REJECTED:
            self._backup.save_update(optimizer)
        self.state.lr_backoff.apply(optimizer)

    def check_update(self, optimizer: Optimizer, *, overflow: bool = False) -> bool:
        """Return whether the update may go ahead. This is the step's one sync and one collective."""
        step, stats = self.step, None
        if self._lone.is_alone(step, updates=True):
            return self._check_alone(optimizer, overflow=overflow)
        has_new_gradients = step.phase is Phase.ACCUMULATING
        if step.phase is not Phase.REJECTED:
            if step.updated and (step.phase is Phase.ACCUMULATING or ref(optimizer) in step.updated):
                self._interleaves = True
            stats = self._check(optimizer, overflow=overflow)
            self.components.masks.has_been_checked = True
        is_first_call = not step.has_requested(optimizer)
        if is_first_call:
            step.requested.append(ref(optimizer))
        if stats and step.phase is not Phase.REJECTED:
            step.phase, self._risk = Phase.APPLIED if stats.overflow else Phase.UPDATING, stats.risk
            if not stats.overflow:
                self._pending += self._warnings_of_bad_value()
            if is_first_call and has_new_gradients and not stats.overflow:
                self._check_for_spike(optimizer, stats)
            for warning in self.investigator.review(step, optimizer) if is_first_call and not step.rejection else ():
                self.actions.carry_out(step, *self.actions.consider(step, warning))
        if step.phase is Phase.REJECTED:
            self._backup.drop_gradients()
        elif step.phase is Phase.UPDATING and step.delimited and self._interleaves is not False:
            self._backup.save_update(optimizer)
        elif step.phase is Phase.UPDATING and self._risk is Risk.HIGH:
            self._backup.save_update(optimizer, "cpu")
        return step.phase is not Phase.REJECTED

    def update_ended(self, optimizer: Optimizer) -> None:
        """Leave the model clean, or raise `TrainingDiverged`."""
        step, optimizers = self.step, self.components.optimizers
        self.state.lr_backoff.release()
        pending, self._pending = self._pending, []
        if step.phase is Phase.UPDATING:
            suspicious = self._risk is not Risk.NONE and self._finite.update_is_suspicious(optimizer)
            if suspicious and (finding := locate.after_update(self.components, step)):
                self._reject(finding)
            else:
                self._finite.mark_state_verified(optimizer)
                for each in pending:
                    self.actions.carry_out(step, *each)
                step.phase = Phase.APPLIED
                step.updated += [ref(optimizer)] * (ref(optimizer) not in step.updated)
                if self._interleaves is None and step.delimited and len(step.updated) == len(optimizers):
                    self._interleaves = False
                self.warnings.note_update(step)
                self.investigator.note_update(step, optimizer)
        self.state.log.note_update(landed=ref(optimizer) in step.updated and not step.rejection)
        self._undo_if_rejected()
        if step.rejection:
            self._backup.leave_zero_gradients()
        if not step.delimited:
            recorder.restart()
            if step.phase is Phase.APPLIED and len(step.requested) == len(optimizers):
                self._end()
        if not step.delimited or (step.rejection and step.rejection.damaged):
            self.state.raise_if_stopped()

    def update_failed(self) -> None:
        """The update has raised. It is over and is not counted, in case the loop catches the error and goes on."""
        self.interrupted()
        if self.step.phase is Phase.UPDATING:
            self.step.phase, self._pending = Phase.APPLIED, []
            if not self.step.delimited:
                recorder.restart()

    def scaler_updated(self) -> None:
        if self.step.phase is Phase.REJECTED:
            self._backup.restore_scaler()

    # The guard's own methods.

    def state_dict(self) -> dict[str, Any]:
        """Called in the loop's body after the update, it counts that step as done."""
        state, step = self.state.state_dict(), self.step
        if step.phase is Phase.APPLIED:
            state["counts"]["steps"] = step.number + 1
            state["unseen"] = list(step.metrics) if step.updated and step.metrics else None
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loop_left()
        self.state.load_state_dict(state)
        self.investigator.forget_normal_levels()
        self.step = StepState(self.state.next_step, Phase.IDLE)

    def restore_latest(self) -> int | None:
        if self.state.recovery is None or self.options.snapshot_directory is None:
            raise ValueError("restore_latest needs a guard with a snapshot_directory")
        self.components.find_schedulers()
        with recorder.paused():
            if (state := self.state.recovery.restore_latest()) is None:
                return None
        self.load_state_dict(state)
        return self.state.next_step

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.loop_left()
            self._latest_batch = None
            self._withheld_errors.close()
            self.actions.close()
            self.warnings.check_optimizers()

    # The changes of phase.

    def _begin(self, *, delimited: bool, exact: bool) -> None:
        self.components.refuse_join()
        ranks = self.components.ranks
        if ranks.size == 1 or (delimited and ranks.are_connected):  # one rank may call its model alone
            self.actions.prepare_step()
        # Once a forward pass may have run, the buffers from the end of the last step are the best that there is.
        if exact:
            self._backup.save(exact=True)
        self.step = StepState(self.state.next_step, Phase.ACCUMULATING, delimited, micro_batches=[MicroBatch()])

    def _accumulate(self, *, exact: bool = False) -> MicroBatch:
        """Return the micro-batch that a new forward pass, value or backward pass belongs to."""
        step = self.step
        if not step.delimited and step.phase in (Phase.APPLIED, Phase.REJECTED):
            self._end()
        if step.phase is Phase.IDLE:
            self._begin(delimited=False, exact=exact)
        elif step.phase in (Phase.APPLIED, Phase.UPDATING):  # the next update of this step, or of this closure
            step.phase, step.micro_batches = (
                Phase.ACCUMULATING,
                [MicroBatch(step.batch, step.micro_batches[-1].loss_fn)],
            )
        return self.step.micro_batches[-1]

    def _next_micro_batch(self) -> MicroBatch:
        micro_batches = self.step.micro_batches
        micro_batches[-1].buffers = self.components.buffers.suspicion()
        self._limit_memory()
        micro_batches.append(MicroBatch(self.step.batch, micro_batches[-1].loss_fn))
        return micro_batches[-1]

    def _end_batch(self, *, check: bool) -> None:
        step = self.step
        if step.batch is None:
            return
        self.state.lr_backoff.release()
        alone = self.components.ranks.size == 1
        is_over = bool(step.requested) or len(step.micro_batches) >= _MAX_MICRO_BATCHES
        if alone and not is_over:
            are_cleared = not (self.components.parallel.sharding.hides_gradients or self.components.gradients())
            is_over = are_cleared or step.gradients is None
        if step.phase is Phase.ACCUMULATING:
            step.micro_batches[-1].buffers = self.components.buffers.suspicion()
            if step.requested and not alone:
                self.warnings.observed_too_late()
            elif is_over or check:
                self._check_forward(ends=is_over)
        step.batch = None
        if is_over or self.state.stop:
            self._end()

    def _end_undelimited(self) -> None:
        """End a step that no update has come for. Values that were observed in it belong to the step before."""
        step = self.step
        observed = [value for micro_batch in step.micro_batches for value in micro_batch.observed]
        if step.phase is Phase.ACCUMULATING and not step.requested:
            self.interrupted()
            if observed and self.components.ranks.size > 1:
                self.warnings.observed_too_late()
            elif observed:
                self._backup.save(exact=True)
                step.micro_batches = [MicroBatch(observed=observed, recordings=step.micro_batches[-1].recordings)]
                if step.number:
                    step.updated, step.number = list(map(ref, self.components.optimizers)), step.number - 1
                self._check_forward(ends=True)
            if step.phase is Phase.ACCUMULATING:
                step.phase = Phase.IDLE
                return
        self._end()

    def _end(self) -> None:
        step, state = self.step, self.state
        if step.phase is Phase.IDLE:
            return
        if step.phase is Phase.REJECTED:
            if not step.decided:
                self._undo_if_rejected()
            if step.delimited:
                self._backup.restore_all()
        was_exact, step.phase = self._backup.is_exact, Phase.IDLE
        self._backup.release()
        self._withheld_errors.close()
        state.next_step = max(state.next_step, step.number + 1)
        if step.updated and not step.rejection:
            self.actions.count_update(step)
        elif not (step.requested or step.rejection) and step.metrics and step.metrics.loss is not None:
            state.skips.in_a_row = 0
        for recording in step.micro_batches[-1].recordings.values() if step.micro_batches else ():
            recording.outlive_step(self.components.owns)
        step.micro_batches = []
        if not (was_exact or step.rejection):
            self._backup.save(exact=False)

    # Checking a step, and rejecting it.

    def _check(self, optimizer: Optimizer | None, *, overflow: bool = False, final: bool = False) -> StepStats:
        step = self.step
        self._pre_clip.catch_up()
        step.micro_batches[-1].flags += recorder.take_flags()
        slots = self._finite.measure(step, optimizer, overflow)
        followed = None if step.has_requested(optimizer) else optimizer  # a closure may be called many times
        slots = self.components.ranks.mean(slots | self.investigator.measure(followed) if followed else slots)
        stats = self._finite.judge(step, optimizer, slots, final=final)
        finding = locate.before_update(self.components, step, optimizer, stats, self.options)
        is_fault = finding is not None and finding.kind == "fault"
        if finding and is_fault and stats.overflow and not (stats.suspicious or self.options.on_fault == "stop"):
            # If the scale were kept after such a step, as after a fault, it would never fall to one that works.
            is_fault = stats.scale <= self.options.min_scale or not self.actions.is_plain_overflow(step, finding)
        if (stats.has_bad_value or stats.suspicious) and not is_fault:
            stats = stats._replace(metrics=_finite_part(stats))
        if followed:
            self.investigator.note_stats(followed, stats, slots, is_fault=is_fault)
        if step.metrics and step.metrics.lr is not None:
            step.metrics = step.metrics._replace(loss=stats.metrics.loss) if slots["observed_losses"] else step.metrics
        elif optimizer is None or self.state.follows(optimizer):
            step.metrics = stats.metrics
        self._harmless = finding if finding and finding.kind == "warning" else None
        if finding and is_fault:
            self._reject(finding)
        return stats

    def _check_forward(self, *, ends: bool = False, final: bool = False) -> None:
        """Check the passes so far. `ends` says that the step does, and `final` that its gradients are left over."""
        step = self.step
        if step.phase is not Phase.ACCUMULATING:
            return
        if self._lone.is_alone(step, updates=False):
            self.interrupted()
            return
        self._check(None, final=final)
        for warning in self._warnings_of_bad_value() if ends else ():
            self.actions.carry_out(step, *warning)
        self._undo_if_rejected()

    def _warnings_of_bad_value(self) -> list[tuple[Finding, Decision]]:
        finding, self._harmless = self._harmless, None
        return [self.actions.consider(self.step, finding)] if finding and self.actions.is_new_warning(finding) else []

    def _check_alone(self, optimizer: Optimizer, *, overflow: bool) -> bool:
        """Check a step that the other ranks do not take, and forget it."""
        step = self.step
        self._pre_clip.catch_up()
        step.micro_batches = step.micro_batches or [MicroBatch()]
        step.micro_batches[-1].flags += recorder.take_flags()
        step.rejection = self._lone.check(step, optimizer, self._finite, self._backup, overflow=overflow)
        step.phase, step.batch, step.delimited, step.micro_batches = Phase.IDLE, None, False, []
        self._withheld_errors.close()
        self._backup.save(exact=False)
        return step.rejection is None

    def _check_for_spike(self, optimizer: Optimizer, stats: StepStats) -> None:
        step = self.step
        if not (finding := self.state.spikes_of(optimizer).judge(stats.metrics, stats.applied_norm)):
            return
        finding, decision = self.actions.consider(step, finding)
        if decision.action == "skip":
            self._reject(finding, decision)
        else:
            self._pending.append((finding, decision))

    def _reject(self, finding: Finding, decision: Decision | None = None) -> None:
        step = self.step
        step.rejection = replace(finding, applied=not all(map(self._backup.covers, step.updated)))
        step.phase, self._decision = Phase.REJECTED, decision

    def _undo_if_rejected(self) -> None:
        """Undo a rejected step as far as it has run, and the first time also explain it and apply the policy."""
        step = self.step
        if step.phase is not Phase.REJECTED or step.rejection is None:
            return
        self._backup.restore_model()
        self._withheld_errors.close()
        if step.decided:
            return
        if any(map(self._backup.covers, step.requested)):
            self.components.parallel.sharding.copy_weights_to_model()
        finding, decision = step.rejection, self._decision
        if decision is None:
            finding, decision = self.actions.consider(step, locate.with_damage(self.components, finding))
        if step.delimited and not self.actions.can_rewind_rng(step, finding):
            self._backup.rng_state = None
        step.rejection, step.decided = finding, True
        self.state.next_step = max(self.state.next_step, step.number + 1)
        self.actions.carry_out(step, finding, decision)
        if decision.rollback:  # the rest of the iteration must not move a state that has just been restored
            self._backup.save_after_rollback()

    # What a step keeps.

    def _withhold(self, error: Exception) -> None:
        parameters = set(map(id, [*self.components.parameters(), *parameters_in(self.components.model)]))
        self._withheld_errors.close()
        self._withheld_errors.enter_context(raise_at_unguarded_update(error, parameters))

    def _is_ours(self, recording: Recording) -> bool:
        return any(map(self.components.owns, recording.modules)) or recording.uses(self.components.parameters())

    def _keep_recording(self, micro_batch: MicroBatch, name: str, value: Any) -> None:
        if self.keeps_recordings and isinstance(value, Tensor) and (recording := recorder.capture(value)):
            micro_batch.recordings[name] = recording

    def _forget_cleared_passes(self) -> None:
        """Drop the losses of passes whose gradients the loop has thrown away, such as those of another network."""
        step = self.step
        for micro_batch in step.micro_batches:
            micro_batch.loss = micro_batch.gradients = None
        if not step.delimited:
            step.micro_batches[:-1] = [earlier for earlier in step.micro_batches[:-1] if earlier.observed]

    def _limit_memory(self) -> None:
        """Call before a further micro-batch, whose batch the loop holds in any case."""
        micro_batches = self.step.micro_batches
        del micro_batches[: -_MAX_MICRO_BATCHES + 1]
        self.actions.forget_last_good_batch(larger_than=_MAX_KEPT_BYTES)
        each = micro_batches[-1].nbytes()
        if each and (oldest := len(micro_batches) - 1 - _MAX_KEPT_BYTES // each) >= 0:
            micro_batches[oldest].forget_inputs()


def _finite_part(stats: StepStats) -> StepMetrics:
    """Return a step's metrics without the bad values that have done no harm, since they say nothing of the run."""
    step, loss, norm, lr = stats.metrics
    norms = (each for each in (norm, stats.applied_norm) if each is not None and math.isfinite(each))
    return StepMetrics(step, loss if math.isfinite(loss or 0) else None, norm and next(norms, None), lr)
