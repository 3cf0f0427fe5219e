"""Diagnoses a step that can be run at will: traces it, repeats it, and then varies its batch."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from surefoot._compat.hooks import other_threads_may_draw
from surefoot._diagnosis.batch_dim import NO_SAMPLES, Guess, Layout, infer_layout
from surefoot._diagnosis.sample_search import Selection, search_batch
from surefoot._diagnosis.tracing import Tracing
from surefoot._distributed.parallel import DataParallel, ParallelModel
from surefoot._distributed.ranks import Ranks
from surefoot._records import Diagnosis, Hint
from surefoot._replay import OutOfStep, RecordedStep, Replayer, ReplayRefused, Replays
from surefoot._state.modules import parameters_in
from surefoot._state.rng import RNGState
from surefoot._tensors.losses import LossFunction, require_loss_fn
from surefoot._tensors.trees import parse_batch

NOT_REPEATABLE = (
    "The same step, with the same inputs, weights and RNG state, failed in one replay and not in another. That points "
    "to the hardware, a nondeterministic kernel, uninitialised memory, or state outside the model."
)
BE_DETERMINISTIC = "try torch.use_deterministic_algorithms(True), run without custom kernels, and test the device."
_REPLAYS_DIFFER = "A second replay was healthy. It may have read other data."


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
    samples: at most 34 + 6 * ceil(log2(batch size)) runs in all. On an accelerator, a run that shows something new
    is made two to six times, which saves a sync for each operation. Compiled code runs eagerly meanwhile. If
    the step communicates, as that of a sharded model does, all ranks must call this together.
    """
    require_loss_fn(loss_fn)
    _check_arguments(model, [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ()))
    return diagnose_recorded(model, RecordedStep(batch, loss_fn, RNGState.capture()), optimizer)


def diagnose_recorded(
    model: nn.Module,
    step: RecordedStep,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    repeat: Callable[[Diagnosis], bool] = lambda _: True,
) -> Diagnosis | None:
    """Diagnose a step of a model that no guard has. The other ranks are needed only if it communicates."""
    optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
    parallel, device = DataParallel(model), next((p.device for p in parameters_in(model)), torch.device("cpu"))
    bare = model.module if isinstance(model, DistributedDataParallel) else model
    replayer = Replayer(ParallelModel(model, bare, parallel, Ranks(parallel.process_group, device)), seconds=math.inf)
    ask = partial(diagnose_step, label=0, optimizers=optimizers, repeat=repeat)
    if not parallel.sharded:
        replays = replayer.alone({0: step}, update_lands=False)
        with suppress(ReplayRefused):
            return ask(replays)
    with replayer.in_step({0: step}, update_lands=False) as replays:
        return ask(replays)


def diagnose_step(
    replays: Replays,
    label: Hashable,
    *,
    optimizers: Sequence[Optimizer] = (),
    repeat: Callable[[Diagnosis], bool],
    same_inputs: bool = True,
) -> Diagnosis | None:
    """Trace a step once; return None if it is healthy. If `repeat(result)`, confirm it and search for samples.

    `same_inputs` says that each replay is known to compute from the same values.
    """
    tracing, parsed = Tracing(replays, label, optimizers), parse_batch(replays.steps[label].inputs)
    first = tracing.trace(guess := infer_layout(replays.model, parsed), tries_update=True, reuses=False)
    if (found := first.diagnosis) is None or found.phase == "parameter":
        return found
    layout, second = guess.alternative if first.is_refuted and guess.alternative else guess.layout, None
    if replays.can_vary_inputs and repeat(found):
        with suppress(ReplayRefused, OutOfStep, torch.OutOfMemoryError):
            second = tracing.trace(Guess(layout), tries_update=True, reuses=not first.is_refuted)
    if second is None:
        # Bad weights also fail on most samples, and only a search could tell.
        is_most = found.phase != "input" and len(found.samples or ()) > max(1, guess.layout.size / 2)
        return replace(found, samples=None, cause=None) if is_most else found
    if (again := second.diagnosis) is None:
        return not_repeatable(found, same_inputs=same_inputs)
    if layout.size < 2 or (again.phase == "optimizer" and again.cause == "model"):
        return again

    def fails(selection: Selection) -> bool:
        # Following each sample would cost far more than the step, as would trying the update on each healthy part.
        other = tracing.trace(
            Guess(NO_SAMPLES), selection, tries_update=again.phase == "optimizer", reuses=True
        ).diagnosis
        return other is not None and _fault_identity(other) == _fault_identity(again)

    result = search_batch(layout, parsed, fails, again.samples, uses_rng=tracing.uses_rng)
    if result.samples:
        return replace(again, samples=result.samples, batch_size=layout.size, cause="batch")
    is_model = result.is_everywhere and layout.divides_all(parsed)
    return replace(again, samples=None, cause=again.cause or ("model" if is_model else None))


def layout_of(replays: Replays, label: Hashable, guess: Guess) -> Layout:
    """Return where a step's samples are. If the shapes leave that open, a replay shows it."""
    is_refuted = (
        guess.alternative and Tracing(replays, label, ()).trace(guess, tries_update=False, reuses=False).is_refuted
    )
    return guess.alternative if guess.alternative and is_refuted else guess.layout


def not_repeatable(found: Diagnosis, *, same_inputs: bool) -> Diagnosis:
    """Return the diagnosis of a fault that one replay had and another did not."""
    same_inputs = same_inputs and not other_threads_may_draw()
    hint = Hint.of(found.hint).with_explanation(_REPLAYS_DIFFER)
    if same_inputs:
        hint = Hint(hint.seen, NOT_REPEATABLE, BE_DETERMINISTIC, hint.mechanism)
    return replace(found, samples=None, cause="transient" if same_inputs else None, reproduced=False, hint=hint)


def find_samples(model: nn.Module, batch: Any, fails: Callable[[Selection], bool]) -> list[int] | None:
    """Return the samples of a batch that make `fails` true, by calling it for parts of it; None if unknown."""
    layout, _, is_ambiguous = infer_layout(model, parsed := parse_batch(batch))
    if layout.size < 2 or is_ambiguous:
        return None
    return search_batch(layout, parsed, fails, None, uses_rng=False).samples


def half_of(model: nn.Module, batch: Any, samples: list[int]) -> Selection | None:
    """Return half of a batch, with these samples in it; None if it cannot be divided."""
    layout, _, is_ambiguous = infer_layout(model, parsed := parse_batch(batch))
    if layout.size < 2 or is_ambiguous or layout.may_index_samples(parsed):
        return None
    ordered = sorted(range(layout.size), key=lambda sample: sample not in samples)
    return Selection(layout, sorted(ordered[: layout.size // 2]))


def _check_arguments(model: object, optimizers: Sequence[object]) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be one or more torch optimizers, not {type(optimizer).__name__}.")
    if any(map(nn.parameter.is_lazy, (*parameters_in(model), *model.buffers()))):
        raise ValueError("The model has lazy parameters, which a step would change. Run it once first.")


def _fault_identity(diagnosis: Diagnosis) -> tuple[object, ...]:
    """Return what two diagnoses of the same fault have in common, whichever samples they ran on."""
    if diagnosis.phase == "input":  # a sample's place in a list changes with the selection
        return ("input", *(key for key in str(diagnosis.path).split(".") if not key.isdigit()))
    return diagnosis.phase, diagnosis.op, diagnosis.filename, diagnosis.lineno
