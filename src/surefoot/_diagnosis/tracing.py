"""Runs the replays that a trace needs: one on the CPU, and on an accelerator a survey before it."""

from collections.abc import Hashable, Sequence

from torch.optim import Optimizer

from surefoot._diagnosis.batch_dim import Guess
from surefoot._diagnosis.reads import PredictedReads, Reads
from surefoot._diagnosis.sample_search import Selection
from surefoot._diagnosis.survey import Survey
from surefoot._diagnosis.trace import Trace
from surefoot._replay import Observer, Outcome, Replays
from surefoot._state.modules import parameters_in
from surefoot._state.optimizer import parameters_of

# Each corrects at least the first wrong answer of the one before. After so many, every answer is read.
_PREDICTED_TRACES = 4


class Tracing:
    """The traces of one step, on all of its samples or on some."""

    def __init__(self, replays: Replays, label: Hashable, optimizers: Sequence[Optimizer]) -> None:
        self._replays, self._label, self._optimizers = replays, label, optimizers
        self._trained = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        is_on_cpu = all(parameter.is_cpu for parameter in (*parameters_in(replays.model), *self._trained))
        self._surveys = replays.can_vary_inputs and not is_on_cpu
        #: The latest trace of each pattern that a survey has found.
        self._traces: dict[Hashable, Trace] = {}
        self.uses_rng = False

    def trace(self, guess: Guess, inputs: Selection | None = None, *, tries_update: bool, reuses: bool) -> Trace:
        """With `reuses`, an earlier trace will do if the same operations had non-finite values in it."""
        if not self._surveys:
            return self._traced(guess, inputs, tries_update, Reads())
        outcome = self._run(survey := Survey(), inputs)
        pattern = survey.pattern, outcome.is_finite
        if reuses and pattern in self._traces and not (tries_update and self._optimizers and outcome.is_finite):
            return self._traces[pattern]
        known: dict[Hashable, list[bool]] = {}
        for _ in range(_PREDICTED_TRACES):
            trace = self._traced(guess, inputs, tries_update, reads := PredictedReads(survey.findings, known))
            if reads.were_right():
                if (found := trace.diagnosis) is None or found.phase != "optimizer":  # a survey sees no update
                    self._traces[pattern] = trace
                return trace
        return self._traced(guess, inputs, tries_update, Reads())

    def _traced(self, guess: Guess, inputs: Selection | None, tries_update: bool, reads: Reads) -> Trace:
        step = self._replays.steps[self._label]
        trace = Trace(self._replays.model, guess, self._optimizers, step, reads, tries_update=tries_update)
        self._run(trace, inputs)
        return trace

    def _run(self, observer: Observer, inputs: Selection | None) -> Outcome:
        outcome = self._replays.run(
            self._label, inputs=inputs, backward=True, observer=observer, gradients_of=self._trained
        )
        self.uses_rng |= outcome.uses_rng
        return outcome
