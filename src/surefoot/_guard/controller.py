"""Puts one guard's parts together, and takes a step through its update."""

import threading
from typing import Any
from weakref import WeakMethod

from torch import nn
from torch.optim import Optimizer

from surefoot._guard.boundaries import AroundBatches, BetweenUpdates
from surefoot._guard.cuda_graphs import GraphLaunches
from surefoot._guard.errors import Errors
from surefoot._guard.members import MemberUpdates, Update
from surefoot._guard.passes import Passes
from surefoot._guard.phases import Phases
from surefoot._options import Options
from surefoot._recording import recorder
from surefoot._recording.thread import local
from surefoot._state.components import TrainingComponents
from surefoot._step import APPLIED, IDLE, REJECTED, StepState


class StepController:
    """Follows one run. With several ranks, all of them must report the same updates and the same ends of data."""

    def __init__(self, components: TrainingComponents, options: Options) -> None:
        self.components, self.options = components, options
        self.phases = phases = Phases(components, options)
        self.state, self.actions, self.warnings = phases.state, phases.actions, phases.warnings
        self.batches = AroundBatches(phases, BetweenUpdates(phases))
        self.passes = Passes(phases, self.batches)
        self.graphs = GraphLaunches(phases, self.batches)
        self.errors = Errors(phases, self.passes)
        self.members: MemberUpdates | None = None
        if components.optimizer_set:
            self.members = MemberUpdates(phases, self.batches, WeakMethod(self.update))

    def update(
        self,
        optimizer: Optimizer,
        *,
        has_closure: bool = False,
        checks_later: bool = False,
        moves_weights_first: bool = False,
        overflow: bool = False,
    ) -> Update:
        """A whole step, from top to bottom. The optimizer runs at the `yield`, if that gives True.

        Until now the step has only been noted: the model's call has saved the buffers, the recorder has listed the
        loop's calls, and each backward pass has added its loss and gradient norm. If a closure has yet to run them,
        it calls `phases.check_update` itself, as does an engine that `checks_later`. `moves_weights_first` is for
        LBFGS and SAM, which change the weights between two calls of a closure.
        """
        phases, lr_backoff = self.phases, self.state.lr_backoff
        with local.thread or recorder.paused():
            try:
                # 1. Find the step that this update belongs to.
                phases.thread, phases.trains_in_eval_mode = threading.get_ident(), not self.components.is_training()
                self.warnings.never_stepped.clear()  # of several, one may well wait for a later phase of the run
                boundaries = self.batches.current()
                boundaries.before_update(optimizer, has_closure=has_closure)
                if moves_weights_first and phases.step.phase is not REJECTED:
                    phases.backup.save_update(optimizer)
                if lr_backoff.is_on:
                    lr_backoff.apply(optimizer)

                # 2. Read its numbers with one sync, and run the checks. A fault leaves the optimizer no gradients.
                is_allowed = has_closure or checks_later or phases.check_update(optimizer, overflow=overflow)

                # 3. The optimizer steps.
                yield is_allowed

                # 4. Scan its results if they were in doubt. After a fault: undo, replay, decide and act.
                if lr_backoff.is_on:
                    lr_backoff.release()
                phases.finish_update(optimizer)

                # 5. End the step, unless its iteration goes on. The detector then takes the loss.
                step = phases.step
                boundaries.after_update()
                if phases.follower:
                    phases.follower.update_ended(step)
            except BaseException:
                phases.abandon_update()
                raise

    @property
    def step(self) -> StepState:
        return self.phases.step

    @property
    def closed(self) -> bool:
        return self.batches.is_closed

    @property
    def skipped(self) -> bool:
        return self.step.rejection is not None

    @property
    def replaying(self) -> bool:
        return self.state.replayer.is_running

    @property
    def in_step(self) -> bool:
        return self.step.phase is not IDLE

    @property
    def learning_rate(self) -> float | None:
        """The first parameter group's learning rate in the latest step, as lowered after a rollback."""
        return self.step.metrics.lr if self.step.metrics else None

    def run_started(self, step: int, wrapped: nn.Module, *, first_number: int = 0, tokenizer: Any = None) -> None:
        """`step` steps are done, `wrapped` is the model inside DDP, and the framework counts from `first_number`."""
        self.state.counts["steps"] = self.state.log.updates = step
        self.components.first_step_number = self.state.log.first_step_number = first_number
        self.actions.diagnoser.rows.tokenizer = tokenizer
        self.components.owns(wrapped)

    def state_dict(self) -> dict[str, Any]:
        """Called in the loop's body after the update, it counts that step as done."""
        state, step = self.state.state_dict(), self.step
        if step.phase is APPLIED:
            state["counts"]["steps"] = step.number + 1
            state["unseen"] = list(step.metrics) if step.updated and step.metrics else None
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches.loop_left()
        self.state.load_state_dict(state)
        self.phases.step = StepState(self.state.counts["steps"], IDLE)

    def restore_latest(self) -> int | None:
        if self.state.recovery is None or self.options.snapshot_directory is None:
            raise ValueError("restore_latest needs a guard with a snapshot_directory")
        self.components.find_schedulers()
        with recorder.paused():
            if (state := self.state.recovery.restore_latest()) is None:
                return None
        self.load_state_dict(state)
        return self.state.counts["steps"]

    def give_up(self, reason: str) -> None:
        """Say that the run can no longer be guarded, and forget its step without touching the device."""
        if not self.state.log.unguarded:
            self.state.counts["steps"] = self.step.number + 1 if self.step.requested else self.state.counts["steps"]
            self.phases.step = StepState(self.state.counts["steps"], IDLE)
            self.warnings.never_stepped.clear()
            self.actions.warn_of_unguarded_run(reason)

    def close(self) -> None:
        if not self.closed:
            self.errors.endings.explain_left_loop()
            if self.phases.follower:
                self.phases.follower.closing()
            self.batches.close()
            with recorder.paused():
                self.passes.reading.close()
            self.phases.forget_withheld_error()
            if self.phases.drops:
                self.phases.drops.close()
            self.actions.close()
            self.warnings.check_optimizers()
