"""Explains a run that the script itself ends over a bad value: by an error, by an exit, or by leaving its loop.

No other rank is needed, since the others may have gone on or gone.
"""

import math
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from signal import SIGTERM
from typing import NamedTuple

from torch import Tensor

from surefoot._diagnosis import rejects_a_value, suspects_of
from surefoot._diagnosis.suspects import Suspect, statements_of
from surefoot._errors import TrainingDiverged
from surefoot._failures import ignoring_failures
from surefoot._guard.phases import Phases
from surefoot._incidents import Incident, StepCapture
from surefoot._incidents.incident import Action
from surefoot._patching import own_calls
from surefoot._recording import Loop, Recording, is_handled, recorder
from surefoot._recording.frames import is_users
from surefoot._recording.last_pass import last_call_of, last_loss
from surefoot._records import Diagnosis
from surefoot._records.text import short_path
from surefoot._replay import RecordedStep
from surefoot._step import IDLE, REJECTED, Finding, MicroBatch, StepState

_ELSEWHERE = "No cause was found on this rank, so see the messages of the others."


class _BadLoss(NamedTuple):
    """The loss of a step that has had no update."""

    value: float
    #: The ways to compute it again. None are left if the step has been skipped, and so explained.
    replays: Sequence[RecordedStep]


class _LeftLoop(NamedTuple):
    loss: _BadLoss
    place: tuple[str, int]
    number: int


class Endings:
    """Says nothing, and replays nothing, without evidence that a bad value is the cause."""

    def __init__(self, phases: Phases) -> None:
        self._phases, self._components, self._log = phases, phases.components, phases.state.log
        self.loop = Loop()
        #: By the number of updates, since a later one shows that the run has gone on. None if all has been said.
        self._left: dict[int, _LeftLoop | None] = {}

    def is_ours(self, recording: Recording) -> bool:
        return any(map(self._components.owns, recording.modules)) or recording.uses(self._components.parameters())

    def explain_error(self, error: BaseException, failed: Recording | None, *, ends_run: bool) -> None:
        """Record an incident, and attach it to the error. `failed` is the call or the pass that has raised."""
        is_open = isinstance(error, (Exception, SystemExit)) and not (self._log.is_lost or _is_explained(error))
        if is_open and (ends_run or self._phases.step.phase is not REJECTED):
            with self._alone():
                self._explain_error(error, failed, ends_run=ends_run)
        # An exit may follow a `break`. Another error has left the loop before its test of the loss.
        if _is_explained(error) or (ends_run and not isinstance(error, SystemExit)):
            self._left = {self._log.updates: None}

    def _explain_error(self, error: BaseException, failed: Recording | None, *, ends_run: bool) -> None:
        suspects = suspects_of(error, with_callers=True)
        if suspects is None and not (isinstance(error, Exception) and rejects_a_value(error)):
            return
        suspects, step = suspects or [], self._phases.step
        self._phases.interrupted()
        goes_on = self._phases.options.on_fault != "stop" and is_handled(error, only_in_loop=ends_run)
        may_go_on = goes_on or not (ends_run or suspects)
        replay, diagnosis = None, None
        if failed or not step.rejection:
            replay, diagnosis = self._trace(error, failed, suspects, may_go_on=may_go_on)
        named = next((each for each in suspects if is_users(each.filename)), None)
        remark = None if diagnosis else self._without_trace(suspects) if ends_run and not goes_on else None
        if diagnosis is None and remark is None:
            return
        frames = (each for each in statements_of(error, with_callers=True) if is_users(each.filename))
        place = next((f" at {short_path(each.filename)}:{each.line}" for each in frames), "")
        what = "exited" if isinstance(error, SystemExit) else f"raised {type(error).__name__}"
        harm = named or (diagnosis and diagnosis.harm) or "a value is not finite"
        text = f"the script {what}{place}, because {harm}. {remark or ''}".rstrip()
        incident = self._record(
            self._number(), "warn" if goes_on else "stop", text, replay, diagnosis, error, may_go_on
        )
        notes = [*getattr(error, "__notes__", ()), f"surefoot: {incident}"]
        vars(error).update(surefoot_incident=incident, __notes__=notes)
        recorder.restart()  # a loop that catches it starts afresh

    def _trace(
        self, error: BaseException, failed: Recording | None, suspects: list[Suspect], *, may_go_on: bool
    ) -> tuple[RecordedStep | None, Diagnosis | None]:
        """Try what has raised, then the values that it names, and last what they may have been computed from."""
        diagnoser, last = self._phases.actions.diagnoser, self._last_micro_batch()
        steps = [*last.replays()[: bool(last.loss_fn)], *([failed] if failed and self.is_ours(failed) else [])]
        if (found := diagnoser.explain_error(steps, update_lands=may_go_on))[1]:
            return found
        tensors = [(each, recorder.capture(each.value)) for each in suspects if isinstance(each.value, Tensor)]
        # Further back than the model's own values there may be harmless ones, such as labels that are masked out.
        own = [(each, made) for each, made in tensors if each.value.requires_grad or (made and self.is_ours(made))]
        own.sort(key=lambda pair: not pair[0].value.requires_grad)  # others may be averages over the ranks
        for suspect, recording in [pair for pair in own if pair[1]][:1] if own else tensors:
            if diagnosis := self._trace_value(suspect, recording, may_go_on=may_go_on):
                return recording, replace(diagnosis, harm=str(suspect))
        if loss := self._bad_loss():
            steps = list(loss.replays)
        elif last.has_bad_gradients():
            steps = last.replays()
        else:
            output = None if tensors or isinstance(error, SystemExit) else last_call_of(self._components.owns)
            steps = [output] if output else []
        return diagnoser.explain_error(steps, update_lands=may_go_on)

    def _trace_value(self, suspect: Suspect, recording: Recording | None, *, may_go_on: bool) -> Diagnosis | None:
        """What does not involve the model is this run's only if it comes from its data."""
        diagnoser, is_ours, found = self._phases.actions.diagnoser, bool(recording and self.is_ours(recording)), None
        if recording and (is_ours or not recording.modules):
            found = diagnoser.explain_error([recording], update_lands=may_go_on)[1]
        if found and found.op == "mean" and suspect.value.numel() > 1 and not suspect.has_nan:
            return None  # that is the replay's own mean, of a mask
        if is_ours or (found and found.rows and found.phase != "input"):
            return found
        return diagnoser.explain_input(suspect.name, suspect.value)

    def _without_trace(self, suspects: list[Suspect]) -> str | None:
        """Return what else to say of an error that this run has caused, or None if it may not have."""
        has_nan, has_other_ranks = any(each.has_nan for each in suspects), self._components.ranks.size > 1
        if self._phases.step.rejection:
            return "" if has_nan or self._bad_loss() else None
        if self._bad_loss() or (has_nan and has_other_ranks and last_loss()):
            return _ELSEWHERE * has_other_ranks
        return None

    def note_left_loop(self) -> None:
        """Keep the loss over which the loop has been left, since an evaluation would push it off the tape."""
        if self._log.updates in self._left or self._phases.thread != threading.get_ident():
            return
        with ignoring_failures():
            is_in_loop = self.loop.may_leave and (self.loop.has_open_pass() or last_loss() is None)
            if is_in_loop and (loss := self._bad_loss()) and (place := self.loop.exit_for(loss.value)):
                self._left = {self._log.updates: _LeftLoop(loss, place, self._number())}

    def explain_left_loop(self) -> None:
        """The run is over. Record an incident if its last step ended at the loop's own test of the loss."""
        if own_calls.depth or self._log.is_lost or any(each.action == "stop" for each in self._log.incidents[-1:]):
            return
        with recorder.paused(), self._alone():
            self.note_left_loop()
            left, self._left = self._left.get(self._log.updates), {self._log.updates: None}
            if left:
                self._phases.interrupted()
                found = self._phases.actions.diagnoser.explain_error(left.loss.replays, update_lands=False)
                harm = f"the loss is {'NaN' if math.isnan(left.loss.value) else 'infinite'}"
                text = f"the script left its loop at {short_path(left.place[0])}:{left.place[1]}, because {harm}."
                self._record(left.number, "stop", text, *found, FloatingPointError(harm), False)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Contain failures, and keep replays from DDP, which may be waiting for the step's backward pass."""
        with ignoring_failures(), self._phases.state.replayer.before_backward(), ExitStack() as stack:
            if self._components.ranks.size > 1:
                stack.enter_context(_termination_postponed())
            yield

    def _bad_loss(self) -> _BadLoss | None:
        step, last = self._phases.step, self._last_micro_batch()
        if last.loss is not None and not step.updated:
            # The loop has been given another loss if samples were dropped.
            if not math.isfinite(value := float(last.backward.loss if last.backward else last.loss)):
                return _BadLoss(value, () if step.rejection else last.replays())
        elif (found := last_loss()) and not math.isfinite(found[0]) and self.is_ours(found[1]):
            return _BadLoss(found[0], [found[1]])
        return None

    def _last_micro_batch(self) -> MicroBatch:
        step = self._phases.step
        return step.micro_batches[-1] if step.micro_batches and (step.batch or not step.delimited) else MicroBatch()

    def _number(self) -> int:
        """A watched step is over as soon as its loop is left."""
        step = self._phases.step
        is_current = step.phase is not IDLE or (step.delimited and not step.updated)
        return step.number if is_current else self._log.counts["steps"]

    def _record(
        self,
        number: int,
        action: Action,
        text: str,
        replay: RecordedStep | None,
        diagnosis: Diagnosis | None,
        error: BaseException,
        may_go_on: bool,
    ) -> Incident:
        components, checks = self._components, self._phases.checks
        finding = Finding(kind="fault", harm=str(error), diagnosis=diagnosis, value="error")
        if replay and components.optimizers:  # the history of a run goes with its optimizer
            last = self._last_micro_batch()
            loss_fn = last.loss_fn and (last.loss_fn if isinstance(replay, Recording) else replay.loss_fn)
            raising = MicroBatch(last.batch, loss_fn, error=error if isinstance(error, Exception) else Exception(text))
            raising.recordings = {"error": replay} if isinstance(replay, Recording) else {}
            failed = StepState(number, IDLE, micro_batches=[raising])
            finding = checks.investigate_alone(failed, finding, update_lands=may_go_on)
        headline = "Training stopped at step" if action == "stop" else "Step"
        incident = Incident(
            step=number,
            kind="fault",
            action=action,
            message=f"{headline} {components.shown(number)}: {text}",
            ranks=[components.ranks.rank],
            diagnosis=finding.diagnosis,
            root_cause=finding.root_cause,
            layers=checks.layer_history(),
        )
        capture = (
            StepCapture(replay.inputs, replay.rng_state, components.model, components.optimizers) if replay else None
        )
        self._log.record(incident, capture)
        return incident


@contextmanager
def _termination_postponed() -> Iterator[None]:
    """A launcher ends all ranks once one has exited, and those without a bad row are the first to."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(SIGTERM) != signal.SIG_DFL:
        yield
        return
    arrived: list[int] = []
    signal.signal(SIGTERM, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(SIGTERM, signal.SIG_DFL)
        if arrived:
            signal.raise_signal(SIGTERM)


def _is_explained(error: BaseException | None) -> bool:
    """An exit in the handler of such an error adds nothing to it."""
    if isinstance(error, TrainingDiverged) or hasattr(error, "surefoot_incident"):
        return True
    return error is not None and _is_explained(error.__cause__ or error.__context__)
