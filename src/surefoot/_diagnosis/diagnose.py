"""Diagnoses a step that can be run at will: traces it, repeats it, and then varies its batch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from surefoot._compat.sharding import is_sharded
from surefoot._diagnosis.batch_dim import NO_SAMPLES, Guess, infer_layout
from surefoot._diagnosis.sample_search import search_batch
from surefoot._diagnosis.trace import Trace
from surefoot._failures import failures
from surefoot._records import Diagnosis, Hint
from surefoot._state.modules import parameters_in
from surefoot._state.optimizer import parameters_of
from surefoot._state.sandbox import sandboxed
from surefoot._tensors.losses import LossFunction, checked_loss, require_loss_fn
from surefoot._tensors.trees import copy_batch, parse_batch

NOT_REPRODUCED = (
    "The same step, from the same state, was healthy when it was repeated. Suspect the hardware, a nondeterministic "
    "or compiled kernel, uninitialised memory, or state outside the model."
)
_REPLAYS_DIFFER = "A second replay was healthy. It may have read other data, so the cause is unknown."


def diagnose(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
) -> Diagnosis | None:
    """Explain why a training step gives NaN or infinity, or return None if it does not.

    `loss_fn(model, batch)` returns the loss. With `optimizer`, one or several, the update is tried too, on
    copies. The model, its gradients, the optimizer, the batch and the RNG state are left as they
    were, also if `loss_fn` raises.

    A healthy step runs once. A faulty one is repeated, and then run on parts of the batch to find the
    samples: at most 34 + 6 * ceil(log2(batch size)) runs in all. Compiled code runs eagerly meanwhile. A
    sharded model runs once, and all its ranks must call this together.
    """
    optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
    _check_arguments(model, loss_fn, optimizers)
    return diagnose_step(model, batch, loss_fn, optimizers=optimizers, repeat=lambda _: True, same_inputs=True)


@torch.inference_mode(False)  # copies of the batch must be usable in a backward pass
def diagnose_step(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    *,
    optimizers: Iterable[Optimizer] = (),
    other_modules: Iterable[nn.Module] = (),
    repeat: Callable[[Diagnosis], bool],
    same_inputs: bool,
) -> Diagnosis | None:
    """Trace the step once; return None if it is healthy. If `repeat(result)`, confirm it and search for samples.

    `other_modules` are those outside the model that `loss_fn` calls, which are left unchanged too.
    `same_inputs` says that each call of `loss_fn` is known to compute from the same values.
    """
    step = _Step(model, loss_fn, list(optimizers), list(other_modules))
    parsed = parse_batch(batch)
    guess = infer_layout(model, parsed)
    found, is_refuted = step.run(copy_batch(batch), guess)
    if found is None or found.phase == "parameter":
        return found
    if step.is_sharded or not repeat(found):
        # Bad weights also fail on most samples, and only a search could tell.
        is_most = found.phase != "input" and len(found.samples or ()) > max(1, guess.layout.size / 2)
        return replace(found, samples=None, cause=None) if is_most else found
    layout = guess.alternative if is_refuted and guess.alternative else guess.layout
    again, _ = step.run(copy_batch(batch), Guess(layout))
    if again is None:
        hint = Hint.of(found.hint).with_explanation(NOT_REPRODUCED if same_inputs else _REPLAYS_DIFFER)
        return replace(found, samples=None, cause="transient" if same_inputs else None, reproduced=False, hint=hint)
    if layout.size < 2 or (again.phase == "optimizer" and again.cause == "model"):
        return again
    step.tries_update = again.phase == "optimizer"  # trying the update on each healthy part would only cost time

    def fails(part: Any) -> bool:
        other, _ = step.run(part, Guess(NO_SAMPLES))  # following each sample would cost far more than the step
        return other is not None and _fault_identity(other) == _fault_identity(again)

    result = search_batch(parsed, layout, fails, again.samples, uses_rng=step.uses_rng)
    if result.samples:
        return replace(again, samples=result.samples, batch_size=layout.size, cause="batch")
    is_model = result.is_everywhere and layout.divides_all(parsed)
    return replace(again, samples=None, cause=again.cause or ("model" if is_model else None))


def find_samples(model: nn.Module, batch: Any, fails: Callable[[Any], bool]) -> list[int] | None:
    """Return the samples that make `fails(batch)` true, by calling it on parts of the batch; None if unknown."""
    parsed = parse_batch(batch)
    layout, _, is_ambiguous = infer_layout(model, parsed)
    if layout.size < 2 or is_ambiguous:
        return None
    return search_batch(parsed, layout, fails, None, uses_rng=False).samples


def _check_arguments(model: object, loss_fn: object, optimizers: Sequence[object]) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    require_loss_fn(loss_fn)
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be one or more torch optimizers, not {type(optimizer).__name__}.")
    if any(map(nn.parameter.is_lazy, (*parameters_in(model), *model.buffers()))):
        raise ValueError("The model has lazy parameters, which a step would change. Run it once first.")


@dataclass
class _Step:
    model: nn.Module
    loss_fn: LossFunction
    optimizers: list[Optimizer]
    other_modules: list[nn.Module]
    uses_rng: bool = False
    tries_update: bool = True

    def __post_init__(self) -> None:
        #: Whether the step has collectives, so that every rank must run it equally far and equally often.
        #: After a forward pass it cannot be told, since FSDP2 leaves the root module's parameters gathered.
        self.is_sharded = any(map(is_sharded, parameters_in(self.model)))

    def run(self, batch: Any, guess: Guess) -> tuple[Diagnosis | None, bool]:
        """Return the diagnosis of one traced run, and whether it refuted the guessed layout."""
        with sandboxed(self.model, *self.other_modules) as sandbox:
            sandbox.set_gradients_aside(p for optimizer in self.optimizers for p in parameters_of(optimizer))
            with Trace(self.model, batch, guess, self.optimizers, self.other_modules) as trace:
                try:
                    loss = self._loss(batch)
                except failures() as error:
                    trace.observe_error(error)
                    if not trace.has_fault:
                        raise
                else:
                    trace.observe_loss(loss)
                    if loss.requires_grad and (not trace.has_fault or self.is_sharded):
                        sandbox.backward(loss)
            self.uses_rng |= sandbox.uses_rng
            return trace.explain(self.optimizers if self.tries_update else ()), trace.is_refuted

    def _loss(self, batch: Any) -> Tensor:
        # Going through the wrapper would wait for the other ranks.
        model = self.model.module if isinstance(self.model, DistributedDataParallel) else self.model
        return checked_loss(self.loss_fn(model, batch))


def _fault_identity(diagnosis: Diagnosis) -> tuple[object, ...]:
    """Return what two diagnoses of the same fault have in common, whichever samples they ran on."""
    if diagnosis.phase == "input":  # a sample's place in a list changes with the selection
        return ("input", *(key for key in str(diagnosis.path).split(".") if not key.isdigit()))
    return diagnosis.phase, diagnosis.op, diagnosis.filename, diagnosis.lineno
