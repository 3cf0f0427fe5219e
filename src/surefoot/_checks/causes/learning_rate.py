"""The three signs of a learning rate that is too high, the strongest first."""

from surefoot._checks.evidence import Evidence
from surefoot._checks.weights import AfterPartOfUpdate
from surefoot._checks.wording import loss_phrase, sentences
from surefoot._records import RootCause

# An update of this share of a matrix's norm is too large for any lasting training; healthy ones are near 0.1%.
_LARGE_UPDATE = 0.02
# One update must be larger still to take a calm run straight to NaN.
DESTRUCTIVE_UPDATE = 0.1


def overshoot(e: Evidence) -> RootCause | None:
    """The last update raised the loss of the very batch that it was computed from, and a part of it would not have."""
    batch = e.history.last_batch
    if not batch or not e.knows_last_update or (whole := e.loss_of(batch)) is None:
        return None
    if not whole - batch.loss > e.harmful_rise / 2:
        return None
    for fraction, words in ((0.3, "three tenths"), (0.1, "a tenth"), (0.01, "a hundredth")):
        if (part := e.loss_of(batch, AfterPartOfUpdate(fraction))) is not None and part < batch.loss:
            reason = (
                f"The last update took its own batch from a loss of {batch.loss:.4g} to {loss_phrase(whole)}; "
                f"{words} of it would have lowered that to {part:.4g}."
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


def _shows_in_weights(e: Evidence) -> bool:
    """Without an experiment, only a loss that was rising before this batch shows that the weights are at fault."""
    return not e.was_calm if e.good_batches is None else True


def _learning_rate(e: Evidence, reason: str | None, fraction: float, *, confirmed: bool = False) -> RootCause:
    lr = max(metrics.lr or 0.0 for metrics in list(e.trend.recent)[-20:])
    before = e.lr_before_rise
    suggested = max(lr * fraction, min(before or 0.0, lr / 2))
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
