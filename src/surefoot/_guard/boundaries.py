"""Decides when a step begins and ends: between two updates, or around the batches that an adapter reports."""

import threading
from typing import Any
from weakref import ref

from torch.optim import Optimizer

from surefoot._compat.cuda import is_capturing
from surefoot._guard.phases import Phases
from surefoot._recording import recorder
from surefoot._state.batch import KeptBatch
from surefoot._step import ACCUMULATING, APPLIED, IDLE, MAX_MICRO_BATCHES, REJECTED, UPDATING, MicroBatch, StepState
from surefoot._tensors.losses import LossFunction


class BetweenUpdates:
    """Without an adapter, a step runs from a forward pass to the next update.

    A rejected one lasts until the next forward pass, so that the scheduler and the scaler can be held.
    """

    def __init__(self, phases: Phases) -> None:
        self._phases = phases

    def before_pass(self, *, exact: bool = False) -> None:
        phases = self._phases
        if phases.step.phase in (APPLIED, REJECTED):
            phases.end()
        if phases.step.phase is IDLE:
            phases.begin(delimited=False, exact=exact)
        elif phases.step.phase is UPDATING:
            phases.accumulate_again()

    def before_update(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        phases = self._phases
        is_repeated = ref(optimizer) in phases.step.requested and not phases.step.awaits_updates
        if is_repeated or (has_closure and phases.step.requested):
            phases.end()
        if phases.step.phase is IDLE:
            phases.begin(delimited=False, exact=has_closure)
        is_first = phases.components.ranks.size > 1 and not phases.step.requested
        if is_first and not phases.lone.is_alone(phases.step, updates=True, awaits_closure=has_closure):
            phases.actions.prepare_step()  # only now is it known that all ranks are here
        if phases.state.stop:
            phases.state.raise_if_stopped()

    def after_update(self) -> None:
        phases, components = self._phases, self._phases.components
        recorder.restart()
        is_last = components.has_one_optimizer or len(phases.step.requested) == len(components.optimizers)
        if phases.step.phase is APPLIED and is_last and not phases.step.awaits_updates:
            phases.end()
        if phases.state.stop:
            phases.state.raise_if_stopped()

    def leave(self) -> None:
        """End a step that no update has come for. Values that were observed in it belong to the step before."""
        phases, step = self._phases, self._phases.step
        if step.phase is ACCUMULATING and not step.requested:
            phases.interrupted()
            observed = [value for micro_batch in step.micro_batches for value in micro_batch.observed]
            if observed and phases.components.ranks.size > 1:
                phases.warnings.observed_too_late()
            elif observed:
                phases.backup.save(exact=True)
                step.micro_batches = [MicroBatch(observed=observed, recordings=step.micro_batches[-1].recordings)]
                step.gradients = None
                if step.number:
                    step.updated, step.number = list(map(ref, phases.components.optimizers)), step.number - 1
                phases.check_forward(ends=True)
            if step.phase is ACCUMULATING:
                phases.step = StepState(step.number, IDLE)
        phases.end()


class AroundBatches:
    """An adapter reports each batch's start and end, and a step lasts until an iteration has called an optimizer."""

    def __init__(self, phases: Phases, otherwise: BetweenUpdates) -> None:
        self._phases, self._otherwise = phases, otherwise
        self._latest: KeptBatch | None = None
        self.is_closed = False

    def current(self) -> "AroundBatches | BetweenUpdates":
        """Return the boundaries of the step that is open, or that would begin now."""
        step = self._phases.step
        return self if step.delimited and step.phase is not IDLE else self._otherwise

    def started(
        self, batch: Any, loss_fn: LossFunction | None = None, divisors: tuple[int, ...] = ()
    ) -> KeptBatch | None:
        """`loss_fn(model, batch)` computes the loss again. The backward pass starts from that over `divisors`."""
        phases = self._phases
        if phases.state.log.unguarded or is_capturing():
            return None
        if self.is_closed:
            raise RuntimeError("this guard is closed, or a newer one has taken over its optimizer")
        with recorder.paused():
            if phases.step.batch or not phases.step.delimited:
                self.loop_left()
            if begins := phases.step.phase is IDLE:
                phases.state.raise_if_stopped()
                phases.begin(delimited=True, exact=True)
                phases.state.raise_if_stopped()
            step, phases.thread = phases.step, threading.get_ident()
            step.batch = self._latest = KeptBatch(batch, self._latest)
            if begins:
                phases.backup.rng_state = step.batch.rng_state
                step.micro_batches.clear()
            else:
                phases.limit_memory()
            step.micro_batches.append(MicroBatch(step.batch, loss_fn, divisors))
            recorder.restart(batch)
            return step.batch

    def replaced(self, batch: Any) -> None:
        """The loss will be computed from this batch, which was made from the one that started."""
        step = self._phases.step
        with recorder.paused():
            if step.batch:
                step.batch = step.micro_batches[-1].batch = self._latest = KeptBatch(batch, self._latest)
                recorder.restart(batch)

    def ended(self) -> None:
        """End the step too, unless gradients are accumulating. `raise_if_stopped` comes next."""
        with recorder.paused():
            self._end_batch(check=self._phases.components.reads_are_free())

    def data_ended(self) -> None:
        """End a step that the data has cut short."""
        with recorder.paused():
            self._phases.warnings.check_optimizers()
            if self.current() is self:
                self._phases.check_forward(ends=True, final=True)
                self._phases.end()

    def model_needed(self) -> None:
        """Leave the model clean between two micro-batches, where a framework validates or saves."""
        with recorder.paused():
            if self.current() is self and not self._phases.step.batch:
                self._phases.check_forward()
                self._phases.undo_if_rejected()

    def loop_left(self) -> None:
        """Wind up after a `break` or an exception, which other ranks may not have had. A stop is raised later."""
        step = self._phases.step
        if step.phase is not IDLE:
            with recorder.paused():
                # Deciding would wait for the other ranks.
                step.decided |= step.phase is REJECTED and self._phases.components.ranks.size > 1
                self.current().leave()

    def close(self) -> None:
        self.is_closed = True
        self.loop_left()
        self._latest = None

    def before_pass(self, *, exact: bool = False) -> None:
        if self._phases.step.phase in (APPLIED, UPDATING):
            self._phases.accumulate_again()

    def before_update(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        """Every update of the iteration belongs to its step."""

    def after_update(self) -> None:
        if (rejection := self._phases.step.rejection) and rejection.damaged:
            self._phases.state.raise_if_stopped()

    def leave(self) -> None:
        phases, step = self._phases, self._phases.step
        if (alone := phases.components.ranks.size == 1) or step.requested:
            self._end_batch(check=alone)
        else:
            step.batch = None
            phases.interrupted()
        if step.phase is REJECTED:
            phases.end()

    def _end_batch(self, *, check: bool) -> None:
        phases, step, components = self._phases, self._phases.step, self._phases.components
        if step.batch is None:
            return
        phases.state.lr_backoff.release()
        alone = components.ranks.size == 1
        is_over = bool(step.requested) or len(step.micro_batches) >= MAX_MICRO_BATCHES
        if alone and not is_over:
            are_cleared = not (components.parallel.sharding.hides_gradients or components.gradients())
            is_over = are_cleared or step.gradients is None
        if step.phase is ACCUMULATING:
            step.micro_batches[-1].buffers = components.buffers.suspicion()
            if step.requested and not alone:
                phases.warnings.observed_too_late()
            elif is_over or check:
                phases.check_forward(ends=is_over)
        step.batch = None
        if is_over or phases.state.stop:
            phases.end()
