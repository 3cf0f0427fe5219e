"""Causes that lie in how the step is computed: nondeterminism, low precision, or an unsafe operation."""

import math
import re

import torch

from surefoot._checks.causes.learning_rate import DESTRUCTIVE_UPDATE
from surefoot._checks.evidence import Evidence
from surefoot._checks.safe_arguments import EPSILONS, MASK, Remedy, WithRemedy
from surefoot._checks.wording import sentences
from surefoot._compat.hooks import other_threads_may_draw
from surefoot._diagnosis import BE_DETERMINISTIC, NOT_REPEATABLE
from surefoot._records import Diagnosis, RootCause
from surefoot._records.diagnosis import module_name
from surefoot._records.explanation import as_sentence
from surefoot._state.optimizer import parameters_of

_LARGEST_ORDINARY_OPERAND = 1e6


def replays_differ(e: Evidence) -> RootCause | None:
    return _nondeterministic(NOT_REPEATABLE) if e.diagnosis.cause == "transient" else None


def losses_differ(e: Evidence) -> RootCause | None:
    """A replay that only differs from the step proves nothing, since the step may have run in another context."""
    if e.finding.kind != "spike" or not e.is_exact or None in (losses := [e.own_loss, e.loss_of(e.batch)]):
        return None
    low, high = sorted(loss or 0.0 for loss in losses)
    if not high - low > max(e.trend.margin, 0.5 * e.own_rise) or other_threads_may_draw():
        return None
    return _nondeterministic(
        f"The same step, with the same inputs, weights and RNG state, gave a loss of {low:.4g} in one replay and "
        f"{high:.4g} in another."
    )


def _nondeterministic(evidence: str) -> RootCause:
    return RootCause(kind="nondeterministic", evidence=evidence, fix=as_sentence(BE_DETERMINISTIC), confirmed=True)


def precision(e: Evidence) -> RootCause | None:
    diagnosis = e.diagnosis
    in_16_bits = e.history.uses(torch.float16) or e.history.uses(torch.bfloat16)
    in_16_bits |= any("float16" in tensor.dtype for tensor in diagnosis.tensors)
    if not (e.is_fault and in_16_bits) or diagnosis.phase == "parameter":
        return None
    if diagnosis.phase == "optimizer":
        if not e.was_calm or not any(tensor.dtype == "float16" for tensor in diagnosis.tensors):
            return None
        evidence = "The update of fp16 weights was not finite, although the loss and the gradient were."
        fix = "Keep the weights in float32 and use torch.autocast."
        return RootCause(kind="precision", names=_place(e), evidence=evidence, fix=fix)
    loss = e.loss_in_float32
    if loss is None or loss == math.inf or loss - e.trend.best > 2 * e.trend.margin:
        return None
    return RootCause(
        kind="precision",
        names=_place(e),
        evidence=f"The step fails only in 16 bits. In float32 it is healthy, with a loss of {loss:.4g}.",
        fix=as_sentence(e.hint.fix)
        if "float32" in e.hint.fix
        else f"Compute {_operation(e)} in float32, or use bf16 where fp16 overflows.",
        confirmed=diagnosis.reproduced is not False,
    )


def unsafe_op(e: Evidence) -> RootCause | None:
    diagnosis = e.diagnosis
    was_traced = diagnosis.op or (e.finding.value == "error" and (diagnosis.phase or diagnosis.hint))
    if not (e.is_fault and was_traced) or diagnosis.phase == "optimizer":
        return None
    if diagnosis.phase == "parameter" or has_huge_operand(diagnosis):
        return None
    if e.hint.mechanism == "nonfinite_constant":
        return None
    tested = e.good_batches is not None
    fix = e.hint.fix or "keep its argument in range, or use a stable form of it."
    tried, works = _try_fix(e)
    if works is False:
        fix = "find out where that value comes from, and correct it there."
    return RootCause(
        kind="unsafe_op",
        names=_place(e),
        evidence=sentences(
            e.hint.explanation or f"The step gives {_operation(e)} a value of ordinary size that it cannot handle.",
            "The loss was normal until now, and the last update was small." if e.weights_fail else e.on_good_batches,
            tried,
        ),
        fix=as_sentence(fix),
        confirmed=tested and e.weights_fail is False and bool(diagnosis.reproduced),
    )


def has_huge_operand(diagnosis: Diagnosis) -> bool:
    """Then the cause is whatever has made it so large, and not the operation."""
    bounds = (bound for tensor in diagnosis.tensors for bound in (tensor.minimum, tensor.maximum) if bound)
    return max(map(abs, bounds), default=0.0) > _LARGEST_ORDINARY_OPERAND


def _try_fix(e: Evidence) -> tuple[str | None, bool | None]:
    """Return a sentence on a replay with the hint's mask or epsilon, and whether that worked, if it can be tried."""
    remedy: Remedy | None = None
    if e.hint.mechanism == "zeros_in_batch":
        remedy = MASK
    elif re.search("clamp|epsilon", e.hint.fix):
        remedy = EPSILONS.get((e.diagnosis.op or "").partition("Backward")[0].lower())
    # Other ranks that replay in step would run the step unchanged.
    if remedy is None or e.experiments.is_in_step:
        return None, None
    observer = WithRemedy(remedy)
    outcome = e.experiments.run(e.batch, observer=observer, gradients_of=parameters_of(e.history.optimizer))
    if outcome is None or not observer.has_changed:
        return None, None
    if outcome.is_finite:
        return f"The fix was tried, and works: with {remedy.words}, the step is finite.", True
    return f"With {remedy.words}, the step still fails.", False


def unsafe_op_on_weights(e: Evidence) -> RootCause | None:
    """An ordinary update has carried a value over the edge of an operation's domain."""
    if not e.was_calm or e.update_size > DESTRUCTIVE_UPDATE or e.good_batches is None:
        return None
    return unsafe_op(e)


def _place(e: Evidence) -> tuple[str, ...]:
    return tuple(filter(None, [e.diagnosis.module or e.diagnosis.tensor]))


def _operation(e: Evidence) -> str:
    module = e.diagnosis.module and module_name(e.diagnosis.module)
    return " in ".join(filter(None, [e.diagnosis.op or "the failing operation", module]))
