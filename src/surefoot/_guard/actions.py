"""Responds to a finding: has it explained, asks the policy, carries out the decision, and records an incident."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from surefoot._checks import When, evaluation
from surefoot._detect import Detector
from surefoot._errors import TrainingDiverged
from surefoot._guard.diagnoser import Diagnoser, micro_batch_of
from surefoot._guard.lost_run import PATIENCE_MINUTES, LostRun
from surefoot._guard.policy import (
    MAX_WAITING_STEPS,
    WAITING_STEPS_PER_REPLAY,
    Decision,
    Facts,
    SkipCounter,
    decide,
    with_plan,
    would_wait,
)
from surefoot._guard.state import GuardState
from surefoot._incidents import Incident, StepCapture
from surefoot._options import Options
from surefoot._recording import recorder
from surefoot._records import Rollback
from surefoot._replay import RecordedStep
from surefoot._state.components import TrainingComponents
from surefoot._step import Finding, MicroBatch, Phase, StepState

_PART_OF_THE_DATA = (
    "Such spikes keep coming from different rows, so they are part of the data, as a rare class is. This one and "
    "later ones are applied."
)
_NOT_DIVIDED = "A micro-batch is left out whole if its bad samples cannot be named, or it cannot run without them."
_LOST = "The run is lost. Further bad steps are skipped without a message, and the script goes on."
_HEADLINES = {
    "drop": "Step {} applied without {}",
    "skip": "Step {} skipped",
    "stop": "Training stopped at step {}",
    "rollback": "Step {} rolled back",
}


class ActionRunner:
    """All ranks call each method together."""

    def __init__(self, components: TrainingComponents, options: Options, state: GuardState) -> None:
        self._components, self._options, self._state = components, options, state
        self.diagnoser = Diagnoser(components, options, state.replayer)
        self._checks = state.checks
        #: Set where the run must not end its script.
        self.lost_run: LostRun | None = None
        self._is_waiting = False
        self._warned_of_evaluation = False
        self._last_good: MicroBatch | None = None
        #: The values and places that are known to be harmless, and whether each has had its warning.
        self._harmless: dict[tuple[str | None, str | None], bool] = {}
        self._held_scheduler = False

    def leave_script_running(self, is_only_run: Callable[[], bool]) -> None:
        """Past the limits on skips, wait for good data or report the run as lost, in place of stopping it."""
        self.lost_run = LostRun(self._state.log, self._components.ranks, is_only_run)

    def close(self) -> None:
        self._last_good = None
        self.diagnoser.rows.close()
        self._state.close()
        self._checks.histories.clear()
        if self._state.recovery:
            self._state.recovery.close()

    def prepare_step(self) -> None:
        """Catch up with a loaded state, and take a snapshot if one is due."""
        state = self._state
        if metrics := state.unseen:
            state.unseen = None
            self.count_update(StepState(metrics.step, Phase.IDLE, metrics=metrics))
        if state.recovery and not (state.skips.in_a_row or state.stop or state.spike_has_just_landed):
            if state.counts["steps"] == 0:
                self._components.find_schedulers()
            state.recovery.snapshot_if_due(state.counts["steps"], state.state_dict)

    def count_update(self, step: StepState) -> None:
        """Take in a step whose update has landed, and respond if the loss has spiked or diverged."""
        state, metrics = self._state, step.metrics
        state.skips.in_a_row = 0
        if self.lost_run:
            self.lost_run.note_update(is_past_limits=state.skips.is_past_limits(self._options))
        self._last_good = step.micro_batches[-1] if step.micro_batches else None
        key = state.followed or (step.updated[0] if step.updated and self._components.has_one_optimizer else None)
        followed = (key and self._checks.histories.get(key)) or self._checks.history_of(None)
        for history in filter(None, map(self._checks.histories.get, step.updated)):
            if history is not followed:  # it may have another loss
                history.detector = Detector() if history.detector is state.detector else history.detector
                history.note_step(history.metrics)
        if metrics is None:
            return
        if state.lr_backoff.is_on:
            state.lr_backoff.count_update()
        state.log.history.append(metrics)
        if is_judged := self._options.on_divergence != "ignore":
            followed.detector = state.detector
        followed.note_step(metrics)
        is_due = is_judged and metrics.loss is not None and (followed.event or followed.trend.is_starting)
        for finding in self._checks.run(When.STEP_END, step, followed) if is_due else ():
            if finding.kind == "divergence":
                finding = self._checks.investigate(step, finding, followed, update_lands=True)
            elif finding.cleared_by is None and state.spike_has_just_landed:
                continue
            self.carry_out(step, *self.consider(step, finding))

    def consider(self, step: StepState, finding: Finding) -> tuple[Finding, Decision]:
        """Explain a finding and decide on it. The run is left unchanged."""
        state, skips, options = self._state, self._state.skips, self._options
        history, is_routine = self._checks.history_of(step.optimizer), False
        if finding.kind == "fault":
            skips = skips.counting(finding, step.number, options)
            if self.lost_run and self.lost_run.was_reported and (finding.damaged or skips.is_past_limits(options)):
                reason = f"No update has been made for {PATIENCE_MINUTES} minutes."
                return finding, Decision("stop", reason) if self.lost_run.is_overdue() else Decision("skip", lost=True)
            # While bad data is waited out the weights do not change, so few of those steps are worth a replay.
            is_waiting = self._is_waiting and state.skips.in_a_row and not (finding.damaged or finding.applied)
            is_routine = bool(is_waiting and skips.in_a_row % WAITING_STEPS_PER_REPLAY)
            if not (is_routine and skips.in_a_row <= MAX_WAITING_STEPS):
                finding = self.diagnoser.explain_fault(step, finding, in_a_row=skips.in_a_row)
                finding = self._checks.investigate(step, finding, history, update_lands=False)
        elif finding.is_harmless_value:
            finding = self.diagnoser.explain_fault(step, finding, in_a_row=1)
            finding = self._checks.with_evident_cause(step, finding, history)
        elif finding.kind == "spike" and finding.harmful:
            lands = options.on_spike == "warn" or finding.clipped
            finding = self.diagnoser.explain_spike(step, finding, history.spikes.usual_norm(), update_lands=lands)
            if not lands and history.spikes.accepts(self.diagnoser.rows_behind(step, finding)):
                return replace(finding, diagnosis=None), Decision("warn", _PART_OF_THE_DATA)
            finding = self._checks.investigate(step, finding, history, update_lands=lands)

        weights_work = would_wait(finding, skips, options) and (is_routine or self._can_wait(step, finding))
        facts = Facts(weights_work, can_stop=self.lost_run is None)
        decision = decide(finding, step.number, skips, options, facts)
        if decision.goes_back_for and state.recovery:
            (why, onset), cause = decision.goes_back_for, finding.root_cause
            helps = self._checks.rollback_for(cause) if cause else Rollback.HELPS
            plan = state.recovery.plan(step.number, onset, why, state.log.history, cause, helps)
            decision = with_plan(decision, plan, finding, facts)
        return finding, decision

    def is_new_warning(self, finding: Finding) -> bool:
        """Return whether a bad value that does no harm is the first from its place."""
        key = finding.value, finding.place
        is_new, self._harmless[key] = not self._harmless.get(key), True
        return is_new

    @property
    def has_harmless_values(self) -> bool:
        """Whether a loss that was not finite has had finite gradients, or ones that the loop repaired."""
        return any(value == "loss" for value, _ in self._harmless)

    def is_plain_overflow(self, step: StepState, finding: Finding) -> bool:
        """Return whether a step with a NaN loss has overflowed only because the loss scale is too high."""
        key = finding.value, finding.place
        if key not in self._harmless and self.diagnoser.has_finite_gradients(step, finding):
            self._harmless[key] = False
        return key in self._harmless

    def _can_wait(self, step: StepState, finding: Finding) -> bool:
        # A loop that is watched by index goes over the same data again and again, as PPO does over a rollout.
        batch = micro_batch_of(step, finding).batch
        if not (self.lost_run or (batch and not batch.holds_data and self._options.default_limits)):
            return False
        return self.diagnoser.passes(self._last_good_replay())

    def forget_last_good_batch(self, larger_than: int) -> None:
        if self._last_good and self._last_good.nbytes() > larger_than:
            self._last_good.forget_inputs()

    def _last_good_replay(self) -> RecordedStep | None:
        return next(iter(self._last_good.replays()), None) if self._last_good else None

    def can_rewind_rng(self, step: StepState, finding: Finding) -> bool:
        if self._state.log.is_lost:
            return False
        return self.diagnoser.can_rewind_rng(step, finding, self._last_good_replay(), self._state.skips.in_a_row + 1)

    def check_evaluation(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not self._warned_of_evaluation and (harm := evaluation.nan_in(output)):
            self.warn_of_evaluation(harm, evaluation.as_recording(module, args, kwargs))

    def warn_of_evaluation(self, harm: str, replay: RecordedStep) -> None:
        """Warn once of a NaN under evaluation. No other rank is needed."""
        if self._warned_of_evaluation:
            return
        self._warned_of_evaluation = True
        components, number = self._components, self._state.counts["steps"]
        with recorder.paused():
            diagnosis = self.diagnoser.explain_evaluation(replay)
        incident = self._own_warning(
            f"In an evaluation before step {components.shown(number)}, {harm}. Metrics that include this "
            "batch are NaN, and cannot pick the best checkpoint. This is said only once.",
            diagnosis=diagnosis,
        )
        capture = StepCapture(replay.inputs, replay.rng_state, components.model) if diagnosis else None
        self._state.log.record(incident, capture)

    def warn_alone(self, findings: Iterable[Finding]) -> None:
        """Record warnings that belong to no update. No other rank is needed."""
        for finding in findings:
            message = f"Step {self._components.shown(self._state.counts['steps'])}: {finding.harm}."
            incident = self._own_warning(message, diagnosis=finding.diagnosis, root_cause=finding.root_cause)
            self._state.log.record(incident)

    def _own_warning(self, message: str, **found: Any) -> Incident:
        number, ranks = self._state.counts["steps"], [self._components.ranks.rank]
        return Incident(step=number, kind="warning", action="warn", message=message, ranks=ranks, **found)

    def warn_of_held_scheduler(self, name: str) -> None:
        """Say once why a scheduler was not given its metric. No other rank is needed."""
        if not self._held_scheduler:
            self._held_scheduler, number = True, self._state.counts["steps"]
            message = (
                f"Before step {self._components.shown(number)}, {name} was held: its metric is not finite, since it "
                "includes the loss of a bad batch. It would have lowered the learning rate again and again. Leave "
                "such losses out of the metric, which cannot pick the best checkpoint either. This is said only once."
            )
            self._state.log.record(self._own_warning(message))

    def warn_of_unguarded_run(self, reason: str) -> None:
        """No other rank is needed."""
        log, number = self._state.log, self._state.counts["steps"]
        log.unguarded = message = f"From step {self._components.shown(number)} on, the run is not guarded: {reason}"
        log.record(Incident(step=number, kind="warning", action="warn", message=message))

    def carry_out(self, step: StepState, finding: Finding, decision: Decision) -> None:
        """Roll back if that was decided, and record the incident. A stop is raised by `raise_if_stopped`."""
        state, plan = self._state, decision.rollback
        is_repeat = decision.lost and self.lost_run is not None and self.lost_run.was_reported
        if finding.kind == "fault" and not finding.dropped:
            state.skips = state.skips.counting(finding, step.number, self._options)
            if self.lost_run:
                self.lost_run.note_fault(is_lost=decision.lost)
            self._is_waiting = decision.waits
            if decision.waits:  # a stretch that is waited out does not count against the steps after it
                state.skips.recent.clear()
        state.replays_used += finding.diagnosis is not None and finding.diagnosis.reproduced is not None
        if step.rejection and step.metrics:
            state.log.history.append(step.metrics)
        if is_repeat:
            return state.log.count(finding.kind, decision.action)
        sentences = [decision.reason]
        if plan:
            assert state.recovery
            sentences.append(state.recovery.roll_back(plan))
            state.skips, self._last_good = SkipCounter(), None
            self._checks.forget_normal_levels()
        restored = plan.snapshot_step if plan else None
        if restored is None:
            sentences.append(_outcome(step, finding, decision))
        sentences.append(_LOST * decision.lost)
        harm = finding.harm
        if finding.cleared_by is not None:
            harm += f", but nothing is wrong (replays: {finding.cleared_by})"
        if self._components.ranks.size > 1 and finding.ranks:
            harm = f"on {_name_ranks(finding.ranks)}, {harm}"
        outcome = _HEADLINES.get(decision.action, "Step {}").format(
            self._components.shown(step.number), finding.left_out
        )
        incident = Incident(
            step=step.number,
            kind=finding.kind,
            action=decision.action,
            message=" ".join(filter(None, [f"{outcome}: {harm}.", *sentences, finding.ruled_out])),
            ranks=list(finding.ranks),
            diagnosis=finding.diagnosis,
            root_cause=finding.root_cause,
            onset=plan.onset if plan else finding.onset,
            restored_step=restored,
            dropped=finding.dropped,
            history=(step.metrics,) if finding.dropped and step.metrics else (),
        )
        is_saved = state.log.wants_capture(incident)
        if finding.harmful and (is_saved or not finding.dropped):
            incident.layers = self._checks.layer_history()
        is_traced = finding.is_harmless_value if finding.kind == "warning" else finding.diagnosis
        is_captured = is_saved and restored is None and is_traced
        capture = state.replayer.contained(self._capture, step, finding) if is_captured else None
        state.log.record(incident, capture, is_news=decision.lost or decision.reason == _PART_OF_THE_DATA)
        if decision.action == "stop":
            state.stop = TrainingDiverged(str(incident), incident)
        return None

    def _capture(self, step: StepState, finding: Finding) -> StepCapture | None:
        components, micro_batch = self._components, micro_batch_of(step, finding)
        if (batch := micro_batch.batch) and batch.holds_data and batch.is_recoverable():
            return StepCapture(batch.recover(), batch.rng_state, components.model, components.optimizers)
        for recording in micro_batch.replays(finding.value):
            return StepCapture(recording.inputs, recording.rng_state, components.model, components.optimizers)
        return None


def _outcome(step: StepState, finding: Finding, decision: Decision) -> str:
    if finding.dropped:
        return _NOT_DIVIDED if finding.left_out and finding.left_out.micro_batches else ""
    if finding.damaged:
        return "The state is damaged: resume from a checkpoint, and do not save this model."
    if finding.applied:
        return "An update of this step had been applied before that was known; its results are finite."
    if finding.kind == "fault" or decision.action == "skip":
        return "The model is unchanged."
    if finding.is_harmless_value:
        effect = "It does not reach the weights, so the update goes ahead." if step.phase is Phase.UPDATING else ""
        return f"{effect} This is said only once{f' for {finding.place}' if finding.place else ''}.".lstrip()
    if finding.clipped:
        return "Clipping brought it down to the usual size, and the update was applied."
    if (finding.kind, decision.action) == ("spike", "warn") and not decision.reason:
        return 'The update was applied; on_spike="skip" would drop it.'
    if (finding.kind, decision.action) == ("divergence", "warn"):
        return 'Training goes on; on_divergence="rollback" would go back and try again.'
    return ""


def _name_ranks(ranks: tuple[int, ...]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"ranks {', '.join(map(str, ranks))}" if len(ranks) <= 8 else f"{len(ranks)} ranks"
