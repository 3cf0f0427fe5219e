"""Notes the forward and backward passes of a step. It only appends; they are judged at the update."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from surefoot._compat.cuda import is_capturing
from surefoot._dropping import LivePass
from surefoot._guard.boundaries import AroundBatches
from surefoot._guard.phases import Phases
from surefoot._guard.reading import Reading
from surefoot._patching import own_calls
from surefoot._recording import recorder
from surefoot._recording.thread import local
from surefoot._state.modules import parameters_in
from surefoot._stats.finite import as_scalar
from surefoot._stats.pre_clip import BackwardPass
from surefoot._step import ACCUMULATING, IDLE, REJECTED, MicroBatch


class Passes:
    """Listens to the recorder, the backward pass and `guard.observe`."""

    def __init__(self, phases: Phases, batches: AroundBatches) -> None:
        self._phases, self._batches, self._components = phases, batches, phases.components
        is_single = self._components.ranks.size == 1
        self.calls_its_model = is_single and any(p.requires_grad for p in parameters_in(self._components.model))
        self._has_called_its_model = False
        self.reading, self._wiring = Reading(phases), phases.checks.wiring

    @property
    def needs_every_step(self) -> bool:
        """A first fault that is skipped can go unexplained, since the next is. One that ends the run cannot."""
        phases = self._phases
        return phases.options.on_fault == "stop" or bool(phases.state.counts["faults"] or phases.follower)

    def module_called(self, module: nn.Module) -> bool:
        """In a loop without an adapter, the first call of the model begins a step."""
        phases, step, trains = self._phases, self._phases.step, torch.is_grad_enabled()
        if not self._components.owns(module):
            return False
        self._has_called_its_model |= trains
        self._wiring.is_model_called = True
        if trains and (number := max(step.number, phases.state.counts["steps"])) >= self.reading.next_step:
            self.reading.model_called(number)
        if not (module.training or phases.trains_in_eval_mode):
            return True
        if step.phase is IDLE:
            # Without gradients too, a module in training mode writes its buffers. One rank may make that call alone.
            if trains or (module.training and self._components.ranks.size == 1):
                phases.begin(delimited=False, exact=True)
        elif trains and step.phase is not ACCUMULATING:
            if not step.delimited:
                self._batches.current().before_pass(exact=True)
        elif trains and step.micro_batches[-1].gradients is not None:
            self._next_micro_batch()
        elif trains and step.gradients is None and not phases.backup.is_exact:  # an observed value began the step
            phases.backup.save(exact=True)
        return True

    def module_evaluated(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if self._components.owns(module):
            self.reading.model_evaluated(module, args, kwargs, output)
            if not module.training:
                self._phases.actions.check_evaluation(module, args, kwargs, output)

    def observed(self, name: str, value: Any) -> None:
        if is_capturing():
            return
        with recorder.paused():
            scalar, phases = as_scalar(name, value), self._phases
            # What comes after a skipped update belongs to the skipped step.
            if own_calls.depth or self._batches.is_closed or (phases.step.phase is REJECTED and phases.backup.is_exact):
                return
            micro_batch = self.micro_batch()
            if micro_batch.drop:  # the value is of the samples that were dropped too
                return
            micro_batch.observed.append((name, scalar))
            if name not in micro_batch.recordings:
                self._keep_recording(micro_batch, name, value)

    def backward_starting(self, root: Tensor | None, *, is_scaled: bool) -> BackwardPass | None:
        """Return None for a pass on another thread than the one that trains, which is of another model."""
        phases, step = self._phases, self._phases.step
        if phases.thread != threading.get_ident():
            return None
        backward = phases.pre_clip.start(root, is_scaled=is_scaled)
        if self._components.ranks.size > 1 and (step.phase is not ACCUMULATING or step.gradients is None):
            phases.lone.first_backward_starting()
        phases.checks.backward_starting(root)
        return backward

    def backward_ended(self, backward: BackwardPass, loss: Tensor | None, live: LivePass | None = None) -> bool:
        """Return whether the pass was this run's. `loss` is what it started from, if one number, without loss scale."""
        if not backward.reached_parameters():
            return False
        phases = self._phases
        self.calls_its_model &= self._has_called_its_model
        self._has_called_its_model = False
        if phases.warnings.never_stepped:
            phases.warnings.note_backward_pass()
        micro_batch = phases.step.micro_batches[-1] if phases.step.phase is ACCUMULATING else self.micro_batch()
        step = phases.step
        if backward.starts_afresh and step.gradients is not None:
            self._forget_cleared_passes()
        if step.gradients is None:
            self._components.has_static_gradients = backward.found_gradients
            step.inherits_gradients = not (backward.starts_afresh or self._components.parallel.sharding.hides_gradients)
        else:
            backward.continue_from(step.gradients)
        if micro_batch.gradients is not None:
            micro_batch = self._next_micro_batch()
        phases.pre_clip.measure(backward, step, micro_batch)
        is_part_of_loss = self._components.runs_in_graph and self._components.has_static_gradients
        if loss is not None and not is_part_of_loss:
            micro_batch.loss = as_scalar("loss", loss)
            self._keep_recording(micro_batch, "loss", loss)
        if live and phases.drops:
            phases.drops.pass_ended(step, live)
        if local.thread:
            self.reading.trained_shape = local.thread.tape.input_shape
        if self.reading.is_open:
            self.reading.backward_ended(micro_batch, starts_afresh=backward.starts_afresh)
        if phases.follower:
            phases.follower.pass_ended(step)
        return True

    def closure_returned(self, loss: Any) -> None:
        if isinstance(loss, (Tensor, float)) and self._phases.step.gradients is None:
            self.micro_batch().loss = as_scalar("loss", loss)

    def micro_batch(self) -> MicroBatch:
        """Return the one that a new forward pass, value or backward pass belongs to."""
        if self._phases.step.phase is not ACCUMULATING:
            self._batches.current().before_pass()
        return self._phases.step.micro_batches[-1]

    def _next_micro_batch(self) -> MicroBatch:
        step = self._phases.step
        step.micro_batches[-1].buffers = self._components.buffers.suspicion()
        self._phases.limit_memory()
        step.micro_batches.append(step.micro_batches[-1].following(step.batch))
        return step.micro_batches[-1]

    def _keep_recording(self, micro_batch: MicroBatch, name: str, value: Any) -> None:
        if (
            self._components.keeps_recordings
            and isinstance(value, Tensor)
            and (recording := recorder.capture(value)) is not None
        ):
            micro_batch.recordings[name] = recording

    def _forget_cleared_passes(self) -> None:
        """Drop the losses of passes whose gradients the loop has thrown away, such as those of another network."""
        step = self._phases.step
        step.gradients = None
        for micro_batch in step.micro_batches:
            micro_batch.loss = micro_batch.gradients = None
        if not step.delimited:
            step.micro_batches[:-1] = [earlier for earlier in step.micro_batches[:-1] if earlier.observed]
