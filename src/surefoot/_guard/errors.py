"""Errors that a bad value causes. One in a step that will be skipped is withheld, and any other is explained."""

from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from surefoot._compat.interception import in_custom_forward
from surefoot._guard.endings import Endings
from surefoot._guard.passes import Passes
from surefoot._guard.phases import Phases
from surefoot._patching import own_calls
from surefoot._recording import Loop, Recording, is_handled, recorder
from surefoot._state.modules import parameters_in
from surefoot._state.optimizer import gradients_of, parameters_of
from surefoot._tensors.scan import all_tensors_finite

GUARDED: "WeakSet[Optimizer]" = WeakSet()


class Errors:
    """Listens to the recorder, to gradient clipping, and to whatever sees an exception leave the loop."""

    def __init__(self, phases: Phases, passes: Passes) -> None:
        self._phases, self._passes, self._components = phases, passes, phases.components
        self._may_skip = phases.options.on_fault != "stop"
        self.endings = Endings(phases)

    def invalid_argument(self, error: Exception, recording: Recording) -> bool:
        """Take an error that a bad value has caused for a fault, if this is a training step that may be skipped."""
        step, trains = self._phases.step, self._phases.trains_in_eval_mode or self._components.is_training()
        is_between_batches = step.delimited and step.batch is None
        has_gradients = torch.is_grad_enabled() or in_custom_forward()  # such as a reentrant checkpoint's
        if is_between_batches or not (self._may_skip and trains and has_gradients):
            return False
        if not self.endings.is_ours(recording) or is_handled(error):
            return False
        micro_batch = self._passes.micro_batch()
        if micro_batch.error is None:
            micro_batch.error = error.with_traceback(None)
            micro_batch.recordings["error"] = recording
            self._withhold(error)
        return True

    def clipping_failed(self, error: Exception, gradients: Any) -> bool:
        """Return whether training can go on, since these non-finite gradients are of a step that will be skipped."""
        ours = set(map(id, self._components.gradients()))
        if not (self._may_skip and isinstance(gradients, list)) or ours.isdisjoint(map(id, gradients)):
            return False
        if is_handled(error):
            return False
        self._withhold(error)
        return True

    def raised(self, error: BaseException, recording: Recording | None) -> None:
        """Explain an error of a call or a backward pass, if a bad value has caused it. The loop may yet catch it."""
        if not own_calls.depth:
            self._explain(error, recording, ends_run=False)

    def ends_run(self, error: BaseException) -> None:
        """Do the same for an error or an exit that has left the loop, and note it in the run's record."""
        if not own_calls.depth:
            self._phases.state.log.note_error(error)
            self._explain(error, None, ends_run=True)

    def _explain(self, error: BaseException, recording: Recording | None, *, ends_run: bool) -> None:
        with recorder.paused():
            if not isinstance(error, Exception):
                self._phases.interrupted()
            self.endings.explain_error(error, recording, ends_run=ends_run)

    def module_called(self, module: nn.Module) -> None:
        """Learn from the first step where the loop is. Later steps make no call of this."""
        if self._phases.state.log.has_updated:
            vars(self)["module_called"] = None
            if not self.endings.loop.may_leave:
                vars(self)["module_evaluated"] = None
        elif torch.is_grad_enabled() and self._components.owns(module):
            self.endings.loop = Loop()

    def module_evaluated(self, module: nn.Module, *_: object) -> None:
        if not module.training:
            self.endings.note_left_loop()

    def _withhold(self, error: Exception) -> None:
        """Until the step is over, keep an optimizer that no guard has from applying the bad gradients."""
        parameters = set(map(id, [*self._components.parameters(), *parameters_in(self._components.model)]))

        def check(optimizer: Optimizer, *_: object) -> None:
            if optimizer in GUARDED or own_calls.depth:
                return
            if not all_tensors_finite(gradients_of(p for p in parameters_of(optimizer) if id(p) in parameters)):
                handle.remove()
                raise error

        self._phases.forget_withheld_error()
        self._phases.withheld_error = handle = register_optimizer_step_pre_hook(check)
