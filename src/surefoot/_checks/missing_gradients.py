"""Tests by experiment whether the loss depends on parameters that have had no gradient for a while."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from surefoot._checks.check import warning
from surefoot._checks.experiments import Experiments
from surefoot._checks.history import Batch, History
from surefoot._checks.model_parts import by_module
from surefoot._checks.weights import Perturbed
from surefoot._checks.wording import listed, sentences
from surefoot._records import RootCause
from surefoot._stats.layers import LayerSample
from surefoot._step import Finding

_MOST_PERTURBATIONS = 6


def confirm_missing_gradients(
    experiments: Experiments, suspects: NDArray[np.bool_], window: list[LayerSample]
) -> Finding | None:
    """Return the failure, or None if the suspects are unused or frozen, or may be."""
    history, batch = experiments.history, Batch(experiments.step)
    since = f"since step {history.shown(window[0].step)}"
    parameters, last = history.layers.parameters, window[-1]
    indices = np.flatnonzero(suspects)
    plain = experiments.run(batch, gradients_of=[parameters[i] for i in indices])
    if plain is None:
        return _all_missing(history, suspects, window)
    if not plain.is_finite:
        return None
    if any(plain.grad_norms) and not last.grad_norm[history.is_held()].any():
        cause = RootCause(
            kind="not_updated",
            evidence=f"optimizer.step() has found no gradient {since}, but a replay of the step gives one.",
            fix="Call zero_grad() before the backward pass or after optimizer.step(), and not between them.",
            confirmed=True,
        )
        return warning("the gradients are cleared before each update", cause)
    # A loop that removes only some gradients is freezing those parameters.
    if not len(indices := indices[[not norm for norm in plain.grad_norms]]):
        return None
    noise = 10 * np.nan_to_num(abs(plain.loss - batch.loss)) + 1e-4 * abs(plain.loss)

    def loss_with_noise_in(part: NDArray[np.intp]) -> float | None:
        outcome = experiments.run(batch, weights=Perturbed(tuple(part.tolist())))
        return outcome.loss if outcome and not abs(outcome.loss - plain.loss) <= noise else None

    if (changed := loss_with_noise_in(indices)) is None:  # a dead ReLU may stay dead on other weights
        return _all_missing(history, suspects, window)
    # An unused head may be among the suspects, and must not be named.
    parts = [indices[part] for part in by_module([history.layers.names[i] for i in indices], _MOST_PERTURBATIONS)]
    needed = [part for part in parts if len(parts) > 1 and loss_with_noise_in(part) is not None]
    named = np.concatenate(needed) if needed else indices
    names, in_graph = history.names(named), last.has_grad[named].any()
    cause = RootCause(
        kind="no_gradient",
        names=names,
        evidence=sentences(
            f"The gradient of {listed(names)} has been {'exactly zero' if in_graph else 'missing'} {since}, yet "
            f"the loss depends on them: with other values it goes from {plain.loss:.5g} to {changed:.5g}.",
            _dead_since(history, named),
        ),
        fix="Look for dead ReLUs or saturated units (lower the learning rate), weights that all start at zero, and "
        "round, sign or clamp."
        if in_graph
        else "Look for a cut in the graph: detach(), .data, .item(), torch.tensor(), NumPy, argmax or no_grad(). "
        "If they are frozen on purpose, call requires_grad_(False) on them.",
        confirmed=True,
    )
    return _with_dead_output(history, "parameters that the loss depends on get no gradient", cause)


def _all_missing(history: History, suspects: NDArray[np.bool_], window: list[LayerSample]) -> Finding | None:
    """Without an experiment an unused layer looks like a broken one, unless no layer has a gradient."""
    if any(sample.grad_norm[history.is_held() & history.is_matrix].any() for sample in window):
        return None
    if not (names := history.names(suspects & history.is_matrix)):
        return None
    evidence = (
        f"optimizer.step() has found no gradient for any weight matrix since step {history.shown(window[0].step)}."
    )
    is_unused = history.options.record and not history.wiring.is_model_called and not window[-1].has_grad.any()
    if is_unused:
        evidence += " No module that holds them has been called."
        fix = "Build the optimizer from the model that the loop calls, after that is copied, loaded or replaced."
    else:
        fix = "Look for dead ReLUs, a cut in the graph, a missing backward(), or a zero_grad() between it and step()."
    cause = RootCause(kind="not_updated" if is_unused else "no_gradient", names=names, evidence=evidence, fix=fix)
    return _with_dead_output(history, "the weights get no gradient", cause)


def _with_dead_output(history: History, harm: str, cause: RootCause) -> Finding:
    if at := history.wiring.dead_output:
        evidence = sentences(cause.evidence, "The model's output comes from a ReLU, and is 0 for every sample.")
        cause = replace(cause, evidence=evidence, fix="Remove the last ReLU. For a positive output, use softplus.")
    return warning(harm, cause, at)


def _dead_since(history: History, indices: NDArray[np.intp]) -> str | None:
    alive = [sample.step for sample in history.layers.samples if sample.grad_norm[indices].any()]
    return f"They still had a gradient at step {history.shown(alive[-1])}." if alive else None
