"""Makes one step of the updates of many optimizers, as Pyro has, or a loop that steps inside the backward pass.

The step is checked as a whole once: before its first update, or after the backward pass in which its updates ran. Each
update also gets a look of its own, since its gradient may not exist, or not be final, at any other time.
"""

import math
from collections.abc import Callable, Generator
from contextlib import ExitStack
from weakref import WeakMethod, ref

from torch import Tensor
from torch.optim import Optimizer

from surefoot._checks.repairs import repairs_gradients
from surefoot._compat.backward_end import in_backward_pass
from surefoot._guard.boundaries import AroundBatches
from surefoot._guard.phases import Phases
from surefoot._patching import own_calls
from surefoot._recording import recorder
from surefoot._state.optimizer import gradients_of, parameters_of, state_tensors
from surefoot._state.optimizer_set import OptimizerSet
from surefoot._step import ACCUMULATING, APPLIED, IDLE, REJECTED, Risk, StepState
from surefoot._tensors.scan import all_tensors_finite

Update = Generator[bool, None, None]


class MemberUpdates:
    """Follows the members of an `OptimizerSet`, in one process. `update` is the controller's, for the whole set."""

    def __init__(self, phases: Phases, batches: AroundBatches, update: "WeakMethod[Callable[..., Update]]") -> None:
        self._phases, self._batches, self._components, self._update = phases, batches, phases.components, update
        #: Whether the latest backward pass was this run's, so that an optimizer that is built now belongs to it.
        self.has_latest_pass = True
        #: The step that has been checked, and the ids of the members that have stepped and joined since that began.
        self._checked: StepState | None = None
        self._stepped: set[int] = set()
        self._joined: set[int] = set()
        self._awaited = 0
        self.is_in_pass = self._is_pass_spoiled = False
        #: The first member of the running backward pass whose update has failed, with its bad gradients.
        self._failed: ref[Optimizer] | None = None
        self._bad_gradients: list[tuple[Tensor, Tensor]] = []

    @property
    def _set(self) -> OptimizerSet:
        assert self._components.optimizer_set
        return self._components.optimizer_set

    def add(self, member: Optimizer) -> None:
        self._set.add(member)
        self._joined.add(id(member))
        self._awaited = 0

    def backward_starting(self) -> None:
        phases, step = self._phases, self._phases.step
        if step.phase in (APPLIED, REJECTED) and not step.delimited:
            phases.end()
        if self._components.optimizer_set and (self._joined or self._set.expected):
            self._set.expected = self._set.expected if self._checked is None else []
            self._set.refresh()
        if step.phase is ACCUMULATING:
            step.micro_batches[-1].flags += recorder.take_flags()
        self._components.used_gradients.clear()
        self.is_in_pass, self.has_latest_pass = True, False
        self._is_pass_spoiled, self._failed, self._bad_gradients = False, None, []

    def backward_ended(self) -> None:
        """Check a step whose updates have run inside the pass, as far as they were sure to be finite."""
        if not self._components.used_gradients:
            return
        step, bad, self._bad_gradients = self._phases.step, self._bad_gradients, []
        step.clipped_gradients = step.gradients
        with ExitStack() as undo:
            for parameter, gradient in bad:
                if parameter.grad is None:
                    undo.callback(setattr, parameter, "grad", None)
                parameter.grad = gradient
            undo.callback(self._components.used_gradients.clear)
            self._check_first(self._failed() if self._failed else None)
        self._end_if_complete()

    def update(self, member: Optimizer) -> Update:
        """The member runs at the `yield`, if that gives True."""
        phases = self._phases
        if own_calls.depth or phases.state.replayer.is_running:  # a replay has run the hook that steps it
            yield from _withheld(member)
            return
        with recorder.paused():
            if self.is_in_pass and in_backward_pass():
                yield from self._update_in_pass(member)
            else:
                yield from self._update_after_pass(member)

    def _update_after_pass(self, member: Optimizer) -> Update:
        phases = self._phases
        risk = phases.finite.assess_member(member)[0]
        is_new = phases.step is not self._checked or phases.step.phase is ACCUMULATING or id(member) in self._stepped
        if is_new or (phases.step.phase is IDLE and risk is Risk.HIGH):
            self._stepped.clear()
            phases.step.awaits_updates = False
            self._check_first(member)
        self._stepped.add(id(member))
        if risk is Risk.HIGH and not phases.step.rejection and self._has_bad_gradients(member):
            self._check(member)
        if phases.step.rejection:
            yield from _withheld(member)
        elif not (yield from self._run(member, risk)):
            self._check(member)
        self._end_if_complete()

    def _update_in_pass(self, member: Optimizer) -> Update:
        phases, used = self._phases, self._components.used_gradients
        if not used:
            self._stepped.clear()
            if phases.step.phase is not ACCUMULATING:
                self._batches.current().before_pass()
            self._is_pass_spoiled = self._has_forward_failed()
        self._stepped.add(id(member))
        risk, squared_norms = phases.finite.assess_member(member)
        used.update(squared_norms)
        if risk is Risk.HIGH and not self._failed and self._has_bad_gradients(member):
            self._failed = ref(member)
            self._bad_gradients = [(p, p.grad.detach().clone()) for p in parameters_of(member) if p.grad is not None]
        if self._failed or self._is_pass_spoiled:
            yield from _withheld(member)
        elif not (yield from self._run(member, risk)):
            self._failed = ref(member)

    def _run(self, member: Optimizer, risk: Risk) -> Generator[bool, None, bool]:
        """Return whether the results are finite."""
        phases, key = self._phases, ref(member)
        step, backup, lr_backoff = phases.step, phases.backup, phases.state.lr_backoff
        may_be_undone = backup.covers(ref(self._set))
        if not may_be_undone or id(member) in self._joined:
            if may_be_undone or risk is Risk.HIGH:
                backup.save_update(member, "cpu")
            step.updated.append(key)
        try:
            if lr_backoff.is_on:
                lr_backoff.apply(member)
            yield True
        finally:
            lr_backoff.release()
        if risk is Risk.NONE or not phases.finite.update_is_suspicious(member) or self._are_results_finite(member):
            return True
        step.requested.insert(0, key)
        return False

    def _are_results_finite(self, member: Optimizer) -> bool:
        """The quick look takes large values for bad ones."""
        return all_tensors_finite([*self._components.masks.without(parameters_of(member)), *state_tensors(member)])

    def _has_bad_gradients(self, member: Optimizer) -> bool:
        gradients = gradients_of(parameters_of(member))
        return not (all_tensors_finite(gradients) or repairs_gradients(self._components, member))

    def _has_forward_failed(self) -> bool:
        """Such a step is skipped even if its gradients are finite."""
        phases, buffers = self._phases, self._components.buffers
        if phases.step.phase is REJECTED:
            return True
        if drop := phases.drops and phases.drops.running_drop:
            return drop.rest is None
        has_bad_buffers = not math.isfinite(buffers.suspicion()) and bool(buffers.newly_nonfinite())
        return has_bad_buffers or phases.step.micro_batches[-1].was_rejected()

    def _check_first(self, member: Optimizer | None) -> None:
        self._check(member)
        # Where optimizers are still being built, only the next pass shows that all have stepped.
        is_growing = self._joined or self._set.expected or self._checked is None
        self._awaited = 0 if is_growing and member else len(self._set.members)
        self._checked = self._phases.step
        self._joined.clear()

    def _check(self, member: Optimizer | None) -> None:
        """Take the set through the controller's update, in which nothing runs. `member` is the one that is judged."""
        whole, counts, update = self._set, self._phases.state.counts, self._update()
        assert update
        whole.refresh()
        whole.stepping = member
        try:
            for _ in update(whole):
                self._phases.step.awaits_updates = True
        finally:
            whole.stepping = None
        if not self._phases.step.delimited:
            counts["steps"] = max(counts["steps"], self._phases.step.number + 1)

    def _end_if_complete(self) -> None:
        if len(self._stepped) == self._awaited and (step := self._phases.step).phase is not IDLE:
            step.awaits_updates = False
            self._batches.current().after_update()


def _withheld(member: Optimizer) -> Update:
    """Hide the gradients, since one of torch's own optimizers is called whatever the answer."""
    with ExitStack() as undo:
        for parameter in parameters_of(member):
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        yield False
