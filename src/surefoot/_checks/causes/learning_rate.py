"""The signs of a learning rate that is too high, the strongest first."""

import numpy as np
from numpy.typing import NDArray

from surefoot._checks.evidence import Evidence
from surefoot._checks.history import History
from surefoot._checks.wording import loss_phrase, sentences
from surefoot._records import RootCause

# An update of this share of a matrix's norm is too large for any lasting training; healthy ones are near 0.1%.
_LARGE_UPDATE = 0.02
# One update must be larger still to take a calm run straight to NaN.
DESTRUCTIVE_UPDATE = 0.1
# Gradients that vanish while the weights grow this many times were saturated by the learning rate.
_SATURATING_GROWTH = 5.0
_FRACTIONS = {0.3: "three tenths", 0.1: "a tenth", 0.01: "a hundredth"}


def overshoot(e: Evidence) -> RootCause | None:
    """The last update raised the loss of the very batch that it was computed from, and a part of it would not have."""
    if not (batch := e.history.last_batch) or (whole := e.loss_after_harmful_update) is None:
        return None
    for fraction, words in _FRACTIONS.items():
        if (part := e.loss_after_part_of_update(fraction)) is not None and part < batch.loss:
            reason = (
                f"The last update took its own batch from a loss of {batch.loss:.4g} to {loss_phrase(whole)}. A lower "
                f"rate was tried, and works: {words} of that update lowers it to {part:.4g}."
            )
            return _learning_rate(e, reason, fraction, confirmed=True)
    return None


def raised_learning_rate(e: Evidence) -> RootCause | None:
    before = e.lr_before_rise
    rates = [metrics.lr or 0.0 for metrics in list(e.trend.recent)[-20:]]
    if not before or not (_shows_in_weights(e) or rates[-1] > 3 * rates[0] > 0):
        return None
    # After a jump the old rate is known to work. During a warm-up, the trouble began below the present rate.
    return _learning_rate(e, None, min(max(before, e.trend.best_lr / 2) / max(rates), 0.5))


def large_updates(e: Evidence) -> RootCause | None:
    if e.update_size < (_LARGE_UPDATE if _shows_in_weights(e) else DESTRUCTIVE_UPDATE):
        return None
    reason = f"The last update changed a typical weight matrix by {e.update_size:.0%} of its norm."
    return _learning_rate(e, reason, min(0.3, _LARGE_UPDATE / 4 / e.update_size))


def saturated_by_updates(history: History, vanished: NDArray[np.bool_], seen: str) -> RootCause | None:
    """Gradients that were ordinary at first have vanished as the weights grew, so the design is not at fault."""
    first, last, peak = history.layers.samples[0], history.layers.samples[-1], history.trend.peak_lr
    judged = history.is_matrix & last.has_grad & (first.weight_norm > 0)
    shares = [np.median(sample.grad_norm[vanished]) / (sample.grad_norm.max() or 1.0) for sample in (first, last)]
    growth = float(np.median(last.weight_norm[judged] / first.weight_norm[judged])) if judged.any() else 1.0
    if not (peak and growth > _SATURATING_GROWTH and shares[0] > 100 * shares[1]):
        return None
    return RootCause(
        kind="learning_rate",
        names=history.names(vanished),
        evidence=f"The learning rate of {peak:.3g} is too high. A typical weight matrix has grown {growth:.3g} times "
        f"since step {history.shown(first.step)}, which has saturated the model. {seen}",
        fix=f"Start again with a learning rate of at most {peak / growth:.2g}.",
        suggested_lr=peak / growth,
    )


def _shows_in_weights(e: Evidence) -> bool:
    """Without an experiment, only a loss that was rising before this batch shows that the weights are at fault."""
    return (e.good_batches is not None or not e.was_calm) and e.unprovoked_jump is None


def _learning_rate(e: Evidence, reason: str | None, fraction: float, *, confirmed: bool = False) -> RootCause:
    lr = max(metrics.lr or 0.0 for metrics in list(e.trend.recent)[-20:])
    before = e.lr_before_rise
    suggested = lr * fraction if confirmed else max(lr * fraction, min(before or 0.0, lr / 2))
    if not confirmed and (batch := e.history.last_batch) and e.loss_after_harmful_update is not None:
        # The parts of the update that `overshoot` has tried have not lowered the loss, and some have raised it.
        limit = batch.loss + e.harmful_rise / 2
        failed = [part for part in _FRACTIONS if (e.loss_after_part_of_update(part) or 0.0) > limit]
        suggested = min([suggested, *(lr * part / 3 for part in failed)])
    names, factor = e.fastest_growing_gradients()
    return RootCause(
        kind="learning_rate",
        names=names,
        evidence=sentences(
            f"The learning rate of {lr:.3g} is too high.",
            f"It has risen from {before:.3g}." if before else None,
            e.on_good_batches,
            reason,
            f"The gradient of {names[0]} grew first, {factor:.3g} times." if names else None,
        ),
        fix=f"Keep the learning rate below {suggested:.2g}, "
        + ("and check the schedule." if before else "or add a warm-up if this is the start of the run."),
        confirmed=confirmed,
        suggested_lr=suggested,
    )
