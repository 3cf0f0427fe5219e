"""Decides who takes part in a replay: it communicates on no rank, or on all of them in step."""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, TypeVar

from torch import OutOfMemoryError, Tensor

from surefoot._distributed.parallel import ParallelModel
from surefoot._failures import failures
from surefoot._patching import own_calls
from surefoot._replay.iterators import iterators_kept, reaches_iterator
from surefoot._replay.lockstep import Lockstep
from surefoot._replay.objects import objects_kept
from surefoot._replay.recorded_step import RecordedStep
from surefoot._replay.replays import Replays, Settings, loss_of
from surefoot._replay.sandbox import attributes_kept, eager_stance, gradients_enabled
from surefoot._replay.side_effects import possible_side_effect
from surefoot._replay.trials import OutOfStep, ReplayRefused
from surefoot._state.modules import parameters_in
from surefoot._tensors.trees import copy_batch

logger = logging.getLogger("surefoot")

T = TypeVar("T")
#: By a label that means the same on every rank.
Steps = Mapping[Any, RecordedStep]


class Replayer:
    """Answers questions. A question is a function that runs replays of some steps, and chooses each by the last.

    `update_lands` says that the step in hand is applied, so that only code without side effects may run again.
    `context` goes to a trial's `weights`.
    """

    def __init__(self, run: ParallelModel, *, is_enabled: bool = True, seconds: float = 300.0) -> None:
        self._run, self._is_enabled, self._settings = run, is_enabled, Settings(run, seconds, math.isinf(seconds))
        self._failure_level = logging.WARNING
        #: Whether a replay that all ranks asked for has met a collective.
        self.step_communicates = False
        self.is_redoing = False

    @property
    def may_leave_traces(self) -> bool:
        """Whether the user has asked for the replays, which then have no time limit, or the process is thrown away."""
        return self._settings.may_leave_traces

    @may_leave_traces.setter
    def may_leave_traces(self, value: bool) -> None:
        self._settings.may_leave_traces = value

    @property
    def is_running(self) -> bool:
        return self._settings.is_running or self.is_redoing

    def together(
        self, question: Callable[[Replays], T], steps: Callable[[], Steps], *, update_lands: bool, context: Any = None
    ) -> dict[int, T | None]:
        """Return each rank's answer, or None where its question failed. All ranks call it together.

        Each first asks by itself. If any then finds that its step communicates, all ask again in step.
        """
        ranks, found = self._run.ranks, self.contained(steps) or {}
        if not self._run.parallel.sharded:
            replays = self.alone(found, update_lands=update_lands, context=context)
            reports = ranks.gather((self.ask(question, replays), replays.met_a_collective))
            if not any(met for _, met in reports.values()):
                return {rank: answer for rank, (answer, _) in reports.items()}
            self.step_communicates = True
        with self.in_step(found, update_lands=update_lands, context=context) as replays:
            answer = self.ask(question, replays)
        return ranks.gather(answer)

    def alone(self, steps: Steps, *, update_lands: bool, context: Any = None) -> Replays:
        """Return replays that need no other rank, and are refused at their first collective."""

        def obstacle(label: Hashable) -> str | None:
            return "the model is sharded" if self._run.parallel.sharded else self._obstacle(steps[label], update_lands)

        return Replays(self._settings, steps, obstacle, context)

    def in_step(self, steps: Steps, *, update_lands: bool, context: Any = None) -> Replays:
        """Return replays in which all ranks take part. All must call this, and leave its `with` block."""
        lockstep = Lockstep(self._run.ranks, steps, lambda step: self._obstacle(step, update_lands))
        return Replays(self._settings, steps, lockstep.obstacle, context, lockstep)

    @contextmanager
    def before_backward(self) -> Iterator[None]:
        """Allow replays between a forward pass of the run and its backward pass."""
        self._settings.ddp_is_waiting = self._run.parallel.has_ddp
        try:
            yield
        finally:
            self._settings.ddp_is_waiting = False

    def redo(self, step: RecordedStep, until_backward: ExitStack) -> Tensor:
        """Run a forward pass in place of the run's own, from the present RNG state, and return its loss.

        Its buffers and its draws stay. What it does to Python objects is undone when `until_backward` is closed, since
        the first pass has done that already.
        """
        # A sharded model keeps track of its passes in its attributes.
        parameters = [] if self._run.parallel.sharded else parameters_in(self._run.model)
        if not self._run.parallel.sharded:
            until_backward.enter_context(iterators_kept(self._run.model, step, _refuse, lambda: self.is_redoing))
            until_backward.enter_context(attributes_kept(self._run.model, step))
        until_backward.enter_context(eager_stance)
        self.is_redoing = True
        try:
            with gradients_enabled(), own_calls.with_screens(), objects_kept(parameters):
                return loss_of(step, self._run.given_model, copy_batch(step.inputs))
        finally:
            self.is_redoing = False

    def contained(self, work: Callable[..., T], *args: Any) -> T | None:
        """Return `work(*args)`, or None if it fails, which is logged and never reaches the run."""
        try:
            return work(*args)
        except (ReplayRefused, OutOfStep, OutOfMemoryError) as interruption:
            logger.debug("A replay was cut short: %r", interruption)
        except failures():
            message = "The step could not be diagnosed. It is still handled as the options say."
            logger.log(self._failure_level, message, exc_info=True)
            self._failure_level = logging.DEBUG
        return None

    def ask(self, question: Callable[[Replays], T], replays: Replays) -> T | None:
        with own_calls:
            return self.contained(question, replays)

    def _obstacle(self, step: RecordedStep, update_lands: bool) -> str | None:
        sharding = self._run.parallel.sharding
        if not self._is_enabled:
            return "replays are turned off"
        if update_lands and sharding.gathers and sharding.is_flat:
            return "the model is sharded"
        if self.may_leave_traces:
            return None
        if self._run.parallel.sharded and reaches_iterator(self._run.model, step):  # it must not stop halfway
            return "the model is sharded, and a replay might use up items of an iterator"
        return possible_side_effect(step, self._run.model) if update_lands else None


def _refuse(reason: str) -> NoReturn:
    raise ReplayRefused(reason)
