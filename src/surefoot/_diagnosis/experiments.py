"""Diagnoses a step that can be run at will: traces it, repeats it, and then varies its batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from surefoot._diagnosis.inference import Guess, infer_layout
from surefoot._diagnosis.layouts import Layout, copy_batch
from surefoot._diagnosis.sandbox import sandboxed
from surefoot._diagnosis.search import OutOfReplays, Search, Verdict, replay_limit
from surefoot._diagnosis.trace import Trace
from surefoot._records import Diagnosis
from surefoot._tensors.layouts import local
from surefoot._tensors.losses import checked_loss, require_loss_fn

LossFunction = Callable[[Any, Any], Tensor]

NOT_REPRODUCED = (
    "The same step, from the same state, was healthy when it was repeated. Suspect the hardware, a nondeterministic "
    "or compiled kernel, uninitialised memory, or state outside the model."
)


def diagnose(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
) -> Diagnosis | None:
    """Explain why a training step gives NaN or infinity, or return None if it does not.

    `loss_fn(model, batch)` returns the loss. With `optimizer`, one or several, the update is tried too, on
    copies. The model, its gradients, the optimizer, the batch and the random generators are left as they
    were, also if `loss_fn` raises.

    A healthy step runs once. A faulty one is repeated, and then run on parts of the batch to find the
    samples: at most 34 + 6 * ceil(log2(batch size)) runs in all. Compiled code runs eagerly meanwhile. A
    sharded model runs once, and all its ranks must call this together.
    """
    optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
    _check_arguments(model, loss_fn, optimizers)
    step = _Step(model, loss_fn, optimizers)
    guess = infer_layout(model, batch)
    found, is_refuted = step.run(lambda: copy_batch(batch), guess)
    if found is None or found.phase == "parameter" or step.is_sharded:
        return found
    layout = guess.rival if is_refuted and guess.rival else guess.layout
    again, _ = step.run(lambda: copy_batch(batch), Guess(layout))
    if again is None:
        seen = (found.hint or "").partition("\n")[0]
        return replace(found, samples=None, cause="transient", reproduced=False, hint=f"{seen}\n{NOT_REPRODUCED}")
    if layout.size < 2 or (again.phase == "optimizer" and again.cause == "model"):
        return again
    if again.phase != "optimizer":
        step.optimizers = []  # trying the update on each healthy part would only cost time
    verdict = _Trials(step, batch, layout, again).search()
    if verdict.samples:
        return replace(again, samples=verdict.samples, cause="batch")
    is_model = verdict.is_everywhere and layout.divides_all(batch)
    return replace(again, samples=None, cause=again.cause or ("model" if is_model else None))


def _check_arguments(model: object, loss_fn: object, optimizers: Sequence[object]) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    require_loss_fn(loss_fn)
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be one or more torch optimizers, not {type(optimizer).__name__}.")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy parameters, which a step would change. Run it once first.")


@dataclass
class _Step:
    model: nn.Module
    loss_fn: LossFunction
    optimizers: list[Optimizer]
    draws_noise: bool = False

    def run(self, make_batch: Callable[[], Any], guess: Guess) -> tuple[Diagnosis | None, bool]:
        """Return the diagnosis of one traced run, and whether it refuted the guessed layout."""
        with sandboxed(self.model) as sandbox:
            groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
            sandbox.set_gradients_aside([parameter for group in groups for parameter in group["params"]])
            batch = make_batch()
            with Trace(self.model, batch, guess=guess) as trace:
                try:
                    loss = self._loss(batch)
                except Exception as error:
                    trace.observe_error(error)
                    if trace.finding is None:
                        raise
                else:
                    trace.observe("loss", loss)
                    if loss.requires_grad and (trace.finding is None or self.is_sharded):
                        sandbox.backward(loss)
            self.draws_noise |= sandbox.draws_noise
            return trace.explain(self.optimizers), trace.is_refuted

    def _loss(self, batch: Any) -> Tensor:
        # Going through the wrapper would wait for the other ranks.
        model = self.model.module if isinstance(self.model, DistributedDataParallel) else self.model
        return checked_loss(self.loss_fn(model, batch))

    @property
    def is_sharded(self) -> bool:
        """Whether the step has collectives, so that every rank must run it equally far and equally often."""
        return any(local(parameter) is not parameter for parameter in self.model.parameters())


def _mistake(diagnosis: Diagnosis) -> tuple[object, ...]:
    """Return what two diagnoses of the same fault have in common, whichever samples they ran on."""
    if diagnosis.phase == "input":  # a sample's place in a list changes with the selection
        return ("input", *(key for key in str(diagnosis.path).split(".") if not key.isdigit()))
    return diagnosis.phase, diagnosis.op, diagnosis.filename, diagnosis.lineno


class _Trials:
    """Runs a faulty step on chosen samples of its batch."""

    def __init__(self, step: _Step, batch: Any, layout: Layout, fault: Diagnosis) -> None:
        self._step, self._batch, self._layout, self._fault = step, batch, layout, fault
        self._replays_left = replay_limit(layout.size)
        self._needs_full_batch = False

    def search(self) -> Verdict:
        try:
            verdict = Search(self._layout.size, self._fails).run(self._fault.samples)
            if verdict == Verdict() and self._step.draws_noise and not self._needs_full_batch:
                self._needs_full_batch = True  # a sample that keeps its place keeps its dropout mask
                verdict = Search(self._layout.size, self._fails).run(self._fault.samples)
        except OutOfReplays:
            return Verdict()
        return verdict

    def _fails(self, samples: list[int]) -> bool | None:
        """Leave the other samples out, or where the step cannot do without them, fill their places."""
        if not self._needs_full_batch:
            if (outcome := self._outcome(samples)) is not None:
                return outcome
            self._needs_full_batch = len(samples) > 2
        chosen = set(samples)
        return self._outcome([i if i in chosen else samples[i % len(samples)] for i in range(self._layout.size)])

    def _outcome(self, samples: list[int]) -> bool | None:
        if not self._replays_left:
            raise OutOfReplays
        self._replays_left -= 1
        layout = self._layout._replace(size=len(samples))
        try:
            found, _ = self._step.run(lambda: self._layout.select(self._batch, samples), Guess(layout))
        except Exception:  # the step cannot take a batch of this size
            return None
        return found is not None and _mistake(found) == _mistake(self._fault)
