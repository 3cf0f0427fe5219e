"""Runs the table's checks at their times, and has the ranks agree on what they found."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer

from surefoot._checks.causes.evident import evident_cause
from surefoot._checks.check import Check, Suspicion, When, did_not_apply
from surefoot._checks.conclusion import Conclusion, best_founded, conclude
from surefoot._checks.evidence import Evidence
from surefoot._checks.experiments import Experiments
from surefoot._checks.history import History
from surefoot._checks.table import CAUSES, CHECKS
from surefoot._checks.wiring.memory import Wiring
from surefoot._options import Options
from surefoot._records import Diagnosis, Hint, LayerHistory, Rollback, RootCause, Status, Verdict, Verdicts
from surefoot._records.verdicts import DIVERGENCE
from surefoot._replay import Replayer
from surefoot._state.components import TrainingComponents
from surefoot._stats.layers import layer_history
from surefoot._step import Finding, StepState

T = TypeVar("T")
_DUE = {when: [check for check in CHECKS if check.when is when] for when in When}
_MAX_CONCLUSIONS = 64

#: What a check has returned, with the check's title.
Result = tuple[str, Finding | Suspicion]


class Checks:
    """All ranks call each method together, and get the same result. Each optimizer has a history of its own."""

    def __init__(self, components: TrainingComponents, options: Options, replayer: Replayer) -> None:
        self._components, self._options, self._replayer = components, options, replayer
        self.histories: dict[ref[Optimizer], History] = {}
        self._known: list[ref[Optimizer]] = []
        self._reported: set[str] = set()
        self.wiring, self.verdicts = Wiring(), Verdicts()
        for check in CHECKS:
            if check.title and check.needs and not check.needs(components):
                self.verdicts.add(check.title, did_not_apply(""))

    def history_of(self, optimizer: Optimizer | None) -> History:
        optimizer = optimizer or self._components.optimizers[0]
        if (history := self.histories.get(ref(optimizer))) is None:
            self._known.append(ref(optimizer))
            history = History(self._components, self._options, optimizer, self._known, self._replayer.contained)
            history.wiring = self.wiring
            self.histories[ref(optimizer, self.histories.pop)] = history
        return history

    def run(self, when: When, step: StepState, history: History) -> list[Finding]:
        """Return what the first check of one time finds."""
        for check in _DUE[when]:
            is_due = check.needs is None or check.needs(self._components)
            found = check.run(step, history) if is_due else None
            if found is not None and (findings := self._settled(check, found, step, history)):
                return findings
        return []

    def run_alone(self, when: When, *evidence: Any) -> list[Finding]:
        """Return the new warnings of checks that need neither a replay nor another rank."""
        findings = []
        for title, found in self._results(when, *evidence):
            if isinstance(found, Finding) and self._is_news(title, found):
                self._reported.add(found.harm)
                findings.append(found)
        return findings

    def _results(self, when: When, *evidence: Any) -> Iterator[Result]:
        for check in _DUE[when]:
            if check.needs is None or check.needs(self._components):
                if isinstance(found := self._replayer.contained(check.run, *evidence), Verdict):
                    self.verdicts.add(check.title, found)
                elif found:
                    yield check.title, found

    def _is_news(self, title: str, finding: Finding) -> bool:
        """Note the verdict, and return whether the user has yet to hear of the finding and wants to."""
        if finding.kind == "warning" and finding.root_cause and finding.root_cause.kind in self._options.ignore:
            self.verdicts.add(title, Verdict(Status.NOTE, f"Ignored: {finding.harm}."))
            return False
        if finding.harmful:
            self.verdicts.add(title, Verdict(Status.FAILED, finding.harm))
        return finding.harm not in self._reported

    def before_update(self, step: StepState, history: History) -> Iterator[Finding]:
        """Yield each finding before the next check runs, and stop if the caller has rejected the step over it."""
        for check in _DUE[When.UPDATE]:
            is_due = check.needs is None or check.needs(self._components)
            if is_due and (found := check.run(step, history)) is not None:
                yield from self._settled(check, found, step, history)
                if step.rejection:
                    return
        # What a sample shows waits until a step's collective has told the other ranks that there is something.
        if history.sampled_step == step.number:
            history.pending += self._results(When.SAMPLE, step, history)
        if history.any_rank_has_pending or (history.pending and self._components.ranks.size == 1):
            pending, history.pending = history.pending, []
            yield from self._settle(pending, step, history)
        if history.sampled_step == step.number:  # last, since experiments want the earlier copies
            history.contained(history.copy_weights)

    def _settled(
        self, check: Check, found: Finding | Suspicion | Verdict, step: StepState, history: History
    ) -> list[Finding]:
        if isinstance(found, Verdict):
            self.verdicts.add(check.title, found)
            return []
        if isinstance(found, Finding) and not found.root_cause:
            return [found]
        return self._settle([(check.title, found)], step, history)

    def _settle(self, pending: list[Result], step: StepState, history: History) -> list[Finding]:
        """Test this rank's suspicions, and return the findings of all ranks. A warning is given only once."""

        def test(experiments: Experiments) -> list[Finding]:
            found = []
            for title, each in pending:
                result = each if isinstance(each, Finding) else history.contained(each.test, experiments)
                if isinstance(result, Verdict):
                    self.verdicts.add(title, result)
                if isinstance(result, Finding) and self._is_news(title, result):
                    found.append(result)
                elif isinstance(each, Suspicion) and experiments.count:
                    found.append(_cleared(each.harm, experiments.count, each.onset))
            return found

        answers = self._ask(test, step, history, update_lands=True)
        findings = {finding.harm: finding for found in reversed(answers) for finding in reversed(found)}
        harmful = [finding for finding in reversed(findings.values()) if finding.harmful]
        self._reported.update(finding.harm for finding in harmful if finding.kind == "warning")
        return harmful or list(findings.values())

    def investigate(self, step: StepState, finding: Finding, history: History, *, update_lands: bool) -> Finding:
        """Return a fault, spike or divergence with its cause. A rise that turns out healthy is no longer `harmful`."""
        if finding.kind != "divergence":
            history.sample_now(history.metrics_of(step))
        seen, last, (began, _) = finding.diagnosis or Diagnosis(), history.last_batch, history.trouble or (None, None)
        # A fault that comes again on the same weights is looked at once more, since they may be what has broken.
        occasion = (
            (began, bool(last and last.step < step.number - 1)) if finding.kind == "fault" else began or step.number
        )
        place = seen.phase, seen.op, seen.lineno, seen.module, seen.path, seen.tensor
        key = finding.kind, place, seen.cause, Hint.of(seen.hint).explanation, occasion
        known = None if finding.kind == "divergence" else history.concluded.get(key)
        if all(self._components.ranks.gather(known is not None).values()) and known:
            conclusion = known.repeated(history.shown(step.number))
        else:
            answers = self._ask(partial(_conclude, finding), step, history, finding.value, update_lands=update_lands)
            conclusion = best_founded(answers or [Conclusion()])
            if len(history.concluded) > _MAX_CONCLUSIONS:
                history.concluded.clear()
            history.concluded[key] = conclusion._replace(step=history.shown(step.number))
        if conclusion.cleared:
            history.accept_rise()
            harm = f"the loss has risen since step {history.shown(finding.onset or 0)}"
            return _cleared(harm, conclusion.replays, finding.onset)
        if finding.kind == "divergence":
            history.has_diverged = True
            self.verdicts.add(DIVERGENCE, Verdict(Status.FAILED, finding.harm))
        if finding.kind == "spike" and not (history.trouble and history.trouble[1]):
            history.begin_trouble(step.number, conclusion.cause)
        return conclusion.added_to(finding)

    def with_evident_cause(self, step: StepState, finding: Finding, history: History) -> Finding:
        """Return a warning of a bad value with the cause that its trace shows. Nothing is replayed."""
        cause = history.contained(lambda: evident_cause(Evidence(Experiments(step, history, None), finding)))
        return replace(finding, root_cause=cause)

    def investigate_alone(self, step: StepState, finding: Finding, *, update_lands: bool) -> Finding:
        """Return the cause of an error that a bad value has raised. This one needs no other rank."""
        history = self.history_of(None)
        if self._components.ranks.size == 1:
            history.sample_now(history.metrics_of(step))
        steps = history.contained(history.recorded_steps, step, finding.value) or {}
        replays = self._replayer.alone(steps, update_lands=update_lands, context=history)
        conclusion = history.contained(_conclude, finding, Experiments(step, history, replays))
        return conclusion.added_to(finding) if conclusion else finding

    def _ask(
        self,
        question: Callable[[Experiments], T],
        step: StepState,
        history: History,
        value: str | None = None,
        *,
        update_lands: bool,
    ) -> list[T]:
        answers = self._replayer.together(
            lambda replays: question(Experiments(step, history, replays)),
            partial(history.recorded_steps, step, value),
            update_lands=update_lands,
            context=history,
        )
        return [answer for answer in answers.values() if answer is not None]

    def backward_starting(self, loss: Tensor | None) -> None:
        for history in list(self.histories.values()) or [self.history_of(None)]:
            if not history.layers.wait:
                history.backward_starting(loss)

    def forget_normal_levels(self) -> None:
        """Start to learn what is usual again, as after a rollback or a change of data."""
        for history in list(self.histories.values()):
            history.forget_normal_levels()

    def layer_history(self) -> LayerHistory | None:
        return self._replayer.contained(layer_history, [history.layers for history in list(self.histories.values())])

    @staticmethod
    def rollback_for(cause: RootCause) -> Rollback:
        return next((check.rollback for check in CAUSES if check.kind == cause.kind), Rollback.HELPS)


def _conclude(finding: Finding, experiments: Experiments) -> Conclusion:
    return conclude(CAUSES, Evidence(experiments, finding))._replace(replays=experiments.count)


def _cleared(suspicion: str, replays: int, onset: int | None) -> Finding:
    """Return the record that the user's code ran again, although there is nothing to tell."""
    return Finding(kind="spike", harm=suspicion, harmful=False, onset=onset, cleared_by=replays)
