"""Finds runs that stay finite and do not learn. Each parameter is suspected of each failure only once."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from surefoot._checks.causes.learning_rate import saturated_by_updates
from surefoot._checks.check import Suspicion, passed, warning
from surefoot._checks.experiments import Experiments
from surefoot._checks.fp16 import compare_with_float32
from surefoot._checks.history import History
from surefoot._checks.missing_gradients import confirm_missing_gradients
from surefoot._checks.wording import listed
from surefoot._records import RootCause, Verdict
from surefoot._stats.layers import DRIFT, LayerSample
from surefoot._step import Finding, StepState
from surefoot._tensors.layouts import dtype_name, local

Mask = NDArray[np.bool_]

# Long enough for a rare expert or a short freeze, and short enough to warn within 200 steps.
_STEPS_OF_PATIENCE = 100
_SAMPLES_OF_PROOF = 3
# What no design explains is reported after so many samples, which is at step 7.
_FIRST_SAMPLES = 6
# As shares of the largest gradient norm, and of the peak learning rate.
_VANISHED_GRADIENT = 1e-5
_VANISHED_LR = 3e-5
# A 16-bit matrix has its updates rounded away if no more than this share of its values change.
_FEW_MOVED = 0.25


def stale_gradients(step: StepState, history: History) -> Finding | Verdict | None:
    samples = list(history.layers.samples)
    recent = samples[-_SAMPLES_OF_PROOF:]
    stale = np.all([sample.uncleared for sample in recent], axis=0)
    if len(recent) < _SAMPLES_OF_PROOF or not stale.any():
        history.stale = None
        return passed("The gradients are cleared between updates.") if len(recent) == _SAMPLES_OF_PROOF else None
    if not (names := history.names(_new(history, "stale", stale & history.is_held()))):
        return None
    history.stale = cause = RootCause(
        kind="stale_gradients",
        names=names,
        evidence=f"The gradients of {listed(names)} were still there when the backward passes of steps "
        f"{listed([str(history.shown(sample.step)) for sample in recent])} began, so each update uses the sum of "
        "all so far.",
        fix="Call optimizer.zero_grad() once for each optimizer.step().",
    )
    return warning("gradients are never cleared", cause)


def replicas_differ(step: StepState, history: History) -> Finding | Verdict | None:
    samples = list(history.layers.samples)
    if history.components.ranks.size == 1 or len(samples) < 2:
        return None
    if history.replicated is None:
        # Parameters that differ from the start are split over the ranks on purpose.
        equal = (samples[-1].disagreement < DRIFT) & [local(p) is p for p in history.layers.parameters]
        has_ddp = any(isinstance(module, DistributedDataParallel) for module in history.components.model.modules())
        history.replicated = set(history.names(equal)) if has_ddp or equal.all() else set()
    apart = np.min([sample.disagreement for sample in samples[-_SAMPLES_OF_PROOF:]], axis=0)
    drifted = _new(history, "replicas", (apart > DRIFT) & [name in history.replicated for name in history.layers.names])
    if not (names := history.names(drifted)):
        return passed(f"{len(history.replicated)} parameters are equal on all ranks.") if history.replicated else None
    cause = RootCause(
        kind="replicas_differ",
        names=names,
        evidence=f"The values of {listed(names)} were equal on all ranks, and now differ by "
        f"{samples[-1].disagreement[drifted].max():.2g} of their size.",
        fix="Call the DDP wrapper and not its .module, leave no_sync() before the last backward pass, and give "
        "all ranks the same learning rate.",
    )
    return warning("the ranks' copies of the model have drifted apart", cause)


def not_in_optimizer(step: StepState, history: History) -> Finding | Verdict | None:
    first = _first_samples(history)
    if not (window := _window(history) or (first if first and _holds_replaced_parameters(history) else [])):
        moved = sum([sample.moved for sample in first[1:]], np.zeros(len(history.layers.names))) > 0
        return passed(f"{moved.sum()} of {len(moved)} parameters moved in the first steps.") if moved.any() else None
    # A model that has finished training keeps its last gradients.
    is_fresh = np.any([sample.grad_norm != window[0].grad_norm for sample in window[1:]], axis=0)
    stuck = _always_has_gradient(window) & is_fresh & _never_moved(window)
    if not stuck.any() or not (names := history.names(_new(history, "unheld", stuck & ~history.is_held()))):
        return None
    cause = RootCause(
        kind="not_updated",
        names=names,
        evidence=f"No optimizer that has stepped holds {listed(names)}, whose values get gradients and have not "
        f"changed since step {history.shown(window[0].step)}.",
        fix="Build the optimizer after the model is complete, from all its parameters, and call its step(). If "
        "they are frozen on purpose, call requires_grad_(False) on them.",
    )
    return warning("some parameters are never updated", cause)


def _holds_replaced_parameters(history: History) -> bool:
    """Return whether the optimizer holds parameters that are no part of the model and get no gradient."""
    is_outside = np.array([name.startswith("optimizer.params.") for name in history.layers.names])
    return history.components.has_one_optimizer and bool((is_outside & ~history.layers.samples[-1].has_grad).any())


def standing_still(step: StepState, history: History) -> Finding | None:
    """The optimizer holds the parameters, but its updates are zero or are rounded away."""
    if not (window := _window(history)):
        return None
    updates = sum([sample.updates for sample in window[1:]])
    rates = [sample.lr_sum / sample.updates for sample in window[1:] if sample.updates]
    moved = np.max([sample.moved for sample in window[1:]], axis=0)
    peak = max([sample.lr_sum / sample.updates for sample in history.layers.samples if sample.updates], default=0)
    trained = _always_has_gradient(window) & history.is_held()
    if updates < _STEPS_OF_PATIENCE / 2 or not trained.any():
        return None
    if None in [group.get("lr") for group in history.optimizer.param_groups]:
        return None
    harm, since = "the weights have stopped changing", f"since step {history.shown(window[0].step)}"
    # The end of a long decay is as low, but it is only a small part of its run.
    is_gone = max(rates) == 0 or (max(rates) < _VANISHED_LR * peak and updates > history.trend.steps / 4)
    if is_gone and (max(rates) > 0 or not moved[trained].any()):
        evidence = f"The learning rate has been at most {max(rates):.2g} {since}; its peak was {peak:.3g}."
        fix = "Check that the schedule's length is in the unit in which scheduler.step() is called: steps or epochs."
        cause = RootCause(kind="not_updated", evidence=evidence, fix=fix)
        return warning(harm, cause) if _new(history, "still", trained).any() else None
    # A warm-up, the end of a decay and a converged run all make tiny updates on purpose.
    if rates[-1] > 1.2 * rates[0] or rates[-1] < peak / 4 or _has_converged(history):
        return None
    if not (trained & (moved <= _FEW_MOVED)).any():
        return None
    groups = history.optimizer.param_groups
    exempt = {id(parameter) for group in groups if not group["lr"] for parameter in group["params"]}
    # Most rows of a large table are seldom looked up.
    tables = [m for m in history.components.model.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]
    exempt.update(id(table.weight) for table in tables)
    trained &= [id(parameter) not in exempt for parameter in history.layers.parameters]
    judged = trained & history.is_matrix if (trained & history.is_matrix).any() else trained
    dtypes = [parameter.dtype for parameter in history.layers.parameters]
    is_half = np.array([dtype in (torch.float16, torch.bfloat16) for dtype in dtypes])
    stuck = judged & np.where(is_half, moved <= _FEW_MOVED, _never_moved(window))
    if stuck.sum() <= judged.sum() / 2 or not (names := history.names(_new(history, "still", stuck))):
        return None
    share = f"Only {moved[stuck].mean():.0%} of the values of {listed(names)} change between samples {since}"
    if not is_half[stuck].all():
        evidence = f"{share}, although they get gradients and the learning rate is {rates[-1]:.3g}."
        fix = "Check the learning rate and the clipping threshold, and that no code puts the old weights back."
        return warning(harm, RootCause(kind="not_updated", names=names, evidence=evidence, fix=fix))
    dtype, size = dtypes[int(stuck.argmax())], float(np.median(window[-1].size[stuck]))
    cause = RootCause(
        kind="precision",
        names=names,
        evidence=f"{share}. They are stored in {dtype_name(dtype)}, which at their size of {size:.2g} rounds away "
        f"any update below about {size * torch.finfo(dtype).eps / 3:.2g}. The learning rate is {rates[-1]:.3g}.",
        fix="Keep the weights in float32 and use torch.autocast, or use an optimizer with stochastic rounding or "
        "Kahan summation.",
    )
    return warning("updates are lost to rounding", cause)


def vanishing_gradients(step: StepState, history: History) -> Finding | None:
    if not (window := _window(history)):
        return None
    last = window[-1]
    if _has_learned(history) or last.lr_sum * window[1].updates > 1.2 * window[1].lr_sum * last.updates:
        return None
    tiny = [(s.grad_norm > 0) & (s.grad_norm < _VANISHED_GRADIENT * s.grad_norm.max()) for s in window]
    # A pretrained model may have a few such matrices and still do its job; a quarter of them is another matter.
    suspects = np.all(tiny, axis=0) & history.is_matrix
    if suspects.sum() < (history.is_matrix & last.has_grad).sum() / 4:
        return None
    if not (names := history.names(_new(history, "vanishing", suspects))):
        return None
    evidence = (
        f"The gradient norm of {listed(names)} is at most {last.grad_norm[suspects].max():.2g}, where the largest is "
        f"{last.grad_norm.max():.2g}. The loss has hardly fallen since the start."
    )
    fix = (
        "Look for saturated sigmoid or tanh units. Use a standard initialisation, normalisation layers or residual "
        "connections."
    )
    cause = saturated_by_updates(history, suspects, evidence) or RootCause(
        kind="no_gradient", names=names, evidence=evidence, fix=fix
    )
    return warning("the gradient vanishes on its way through the model", cause)


def cut_graph(step: StepState, history: History) -> Finding | None:
    """A pass that was read has used parameters in a way that leaves them no gradient, and none has come."""
    if not ((cuts := history.wiring.cuts) and (window := _first_samples(history))):
        return None
    is_absent = ~np.any([sample.has_grad for sample in window], axis=0) & _never_moved(window) & history.is_held()
    found = [cuts.get(id(parameter)) for parameter in history.layers.parameters]
    is_copied, is_checkpointed = (
        np.array([bool(cut and cut.is_copy is each) for cut in found]) for each in (True, False)
    )
    suspects = is_absent & (is_copied | (is_checkpointed & is_absent[is_checkpointed].all()))
    if not (names := history.names(named := _new(history, "gradient", suspects))):
        return None
    cut = next(filter(None, (found[index] for index in np.flatnonzero(named))))
    if cut.is_copy:
        how = "torch.tensor copies values that depend on them out of the graph"
        fix = "Use the tensors themselves, and join them with torch.stack or torch.cat."
    else:
        how = "They are used inside a reentrant checkpoint or a custom Function, none of whose inputs requires one"
        fix = "Checkpoint with use_reentrant=False, or call model.enable_input_require_grads()."
    evidence = f"{listed(names)} had no gradient in the first {window[-1].step - window[0].step + 1} steps. {how}."
    cause = RootCause(kind="no_gradient", names=names, evidence=evidence, fix=fix)
    return warning("the graph is cut before some parameters", cause, cut.at)


def missing_gradients(step: StepState, history: History) -> Suspicion | Verdict | None:
    window, first = _window(history), _first_samples(history)
    if first and not window:
        if (reached := np.any([sample.grad_norm != 0 for sample in first], axis=0) & history.is_held()).any():
            return passed(f"{reached.sum()} of the optimizer's {history.is_held().sum()} parameters get a gradient.")
        window = first if _should_have_gradients(step, history) else []
    if not window or not (suspects := _without_gradient(history, window)).any():
        return None

    def test(experiments: Experiments) -> Finding | None:
        may_be_fp16 = history.uses(torch.float16) and window[-1].has_grad[suspects].any()
        in_fp16 = compare_with_float32(experiments) if may_be_fp16 else None
        return in_fp16 or confirm_missing_gradients(experiments, suspects, window)

    return Suspicion("some parameters get no gradient", test)


def _should_have_gradients(step: StepState, history: History) -> bool:
    """A loss of 0 has none, a bad value has had its warning, and another optimizer's model may wait for its turn."""
    components, has_bad_value = history.components, step.stats and step.stats.has_bad_value
    is_known = components.has_one_optimizer and not components.parallel.sharding.hides_gradients
    return is_known and not has_bad_value and all(metrics.loss != 0 for metrics in history.trend.recent)


def _without_gradient(history: History, window: list[LayerSample]) -> Mask:
    silent = np.all([sample.grad_norm == 0 for sample in window], axis=0)
    if not silent.any():
        return silent
    silent &= history.is_held()
    # Something else trains a parameter that moves without a gradient, such as an EMA.
    absent = silent & ~window[-1].has_grad & _never_moved(window)
    # A bias may cancel and a scalar may rest at its clamp, and a perfect fit has no gradient at all.
    zero = silent & window[-1].has_grad
    if not (zero & history.is_matrix).any() or _has_converged(history):
        zero[:] = False
    # A network that started as a copy of a trained one is a target or a teacher.
    norms = history.layers.samples[0].weight_norm
    if np.isin(norms[absent & history.is_matrix], norms[~silent & history.is_matrix]).any():
        _new(history, "gradient", absent)
    return _new(history, "gradient", absent | zero)


def _new(history: History, failure: str, suspects: Mask) -> Mask:
    """Return the suspects that are new and meant to learn, and remember them all."""
    if not suspects.any():
        return suspects
    known = history.suspected.setdefault(failure, set())
    new = suspects & np.array([name not in known for name in history.layers.names])
    known.update(history.names(new))
    return new & history.is_in_training() if new.any() else new


def _has_converged(history: History) -> bool:
    trend = history.trend
    return trend.first > 0 and abs(trend.level) < 0.02 * trend.first


def _has_learned(history: History) -> bool:
    trend = history.trend
    return not trend.first - trend.level < 0.25 * trend.first_size  # the last bias alone can give some progress


def _window(history: History) -> list[LayerSample]:
    """Return the latest samples that span enough steps, or none."""
    samples = list(history.layers.samples)
    for start in range(len(samples) - _SAMPLES_OF_PROOF, -1, -1):
        if samples[-1].step - samples[start].step >= _STEPS_OF_PATIENCE:
            return samples[start:]
    return []


def _first_samples(history: History) -> list[LayerSample]:
    """Return the run's first samples, at the step of the last of them."""
    samples = history.layers.samples
    return list(samples) if len(samples) == _FIRST_SAMPLES else []


def _always_has_gradient(window: list[LayerSample]) -> Mask:
    return np.all([sample.grad_norm != 0 for sample in window], axis=0)


def _never_moved(window: list[LayerSample]) -> Mask:
    return np.all([(s.moved == 0) & (s.weight_norm == window[0].weight_norm) for s in window[1:]], axis=0)
