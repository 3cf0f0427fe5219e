"""From the evidence on a step to its root cause: the highest in rank of the causes that fit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from surefoot._checks.check import Cause, LiesIn
from surefoot._checks.evidence import Evidence
from surefoot._checks.optimizer_settings import ascends_on_purpose
from surefoot._checks.wording import listed, sentences
from surefoot._records import Diagnosis, Hint, RootCause
from surefoot._records.explanation import as_sentence
from surefoot._records.root_cause import OF_THE_WHOLE_RUN
from surefoot._step import Finding


class Conclusion(NamedTuple):
    """What an investigation found."""

    cause: RootCause | None = None
    #: Where there is no cause, what was ruled out.
    note: str = ""
    #: Whether earlier good batches fail on the present weights, or None if that could not be tried.
    weights_fail: bool | None = None
    #: Whether a rise of the loss turned out to be healthy.
    cleared: bool = False
    replays: int = 0
    #: When it was reached, as messages give the step.
    step: int = 0

    def repeated(self, step: int) -> "Conclusion":
        """Return the conclusion of an earlier step, as it is given when the same happens again."""
        if not (cause := self.cause) or step == self.step:
            return self
        return self._replace(cause=replace(cause, evidence=f"Same cause as at step {self.step}. {cause.evidence}"))

    def added_to(self, finding: Finding) -> Finding:
        """Return the finding with this conclusion. The cause is called unknown only where no fix is known either."""
        diagnosis, cause = finding.diagnosis and self._without_blame(finding.diagnosis), self.cause
        if not (diagnosis and diagnosis.hint):
            return replace(finding, root_cause=cause, ruled_out=self.note, diagnosis=diagnosis)
        hint = Hint.of(diagnosis.hint)
        if not (cause or hint.fix):
            hint = hint.with_explanation(sentences(hint.explanation, self.note))
        elif cause and cause.kind == "unsafe_op" and as_sentence(hint.fix) != cause.fix:
            hint = hint.with_explanation(hint.explanation)  # its fix was tried, and failed
        elif cause and cause.kind in OF_THE_WHOLE_RUN and hint.mechanism == "zero_probability":
            cause = replace(cause, fix=f"{cause.fix} To keep the logarithm finite on any weights, {hint.fix}")
        return replace(finding, root_cause=cause, diagnosis=replace(diagnosis, hint=hint))

    def _without_blame(self, diagnosis: Diagnosis) -> Diagnosis:
        """Take the blame off the samples, and the advice off the operation, where the weights are what has failed."""
        kind = self.cause and self.cause.kind
        is_weights = self.weights_fail or kind in OF_THE_WHOLE_RUN
        if not is_weights or diagnosis.phase not in ("forward", "backward", None):
            return diagnosis
        hint = diagnosis.hint
        # A logarithm that is taken together with the softmax or the sigmoid is finite on any finite weights.
        if hint and kind not in ("unsafe_op", "precision") and Hint.of(hint).mechanism != "zero_probability":
            hint = Hint.of(hint).with_explanation("")
        diagnosis = replace(diagnosis, dataset_indices=None, rows=(), batch_number=None, batch_indices=None)
        return replace(diagnosis, samples=None, cause="model", hint=hint)


def best_founded(found: Sequence[Conclusion]) -> Conclusion:
    """Choose among the ranks' conclusions. Weights that fail anywhere clear every rank's batch."""
    best = max(found, key=lambda c: (c.cause is not None, bool(c.cause and c.cause.confirmed), bool(c.weights_fail)))
    cleared = best.cause is None and any(conclusion.cleared for conclusion in found)
    return best._replace(cleared=cleared, weights_fail=any(conclusion.weights_fail for conclusion in found))


def conclude(causes: Sequence[Cause], e: Evidence) -> Conclusion:
    """Name the cause. It stays confirmed only if every other that fits has been ruled out by its experiment."""
    if e.finding.kind == "divergence" and _is_healthy_rise(e):
        return Conclusion(cleared=True)
    # Whether the batch or the weights are at fault takes replays, so it is asked only when a cause depends on it.
    possible = (check for check in _by_rank(causes) if check.lies_in is LiesIn.ANY or e.lies_in & check.lies_in)
    check, cause = next(_fitting(possible, e), (None, None))
    if check is None or cause is None:
        return Conclusion(note=_ruled_out(e), weights_fail=e.weights_fail)
    if cause.confirmed and check.kind and check.lies_in is not LiesIn.ANY:
        rivals = _fitting((other for other in possible if other.kind in check.leaves_open), e)
        if kinds := list(dict.fromkeys(f'"{rival.kind}"' for _, rival in rivals)):
            note = f"The evidence also fits {listed(kinds)}."
            cause = replace(cause, confirmed=False, evidence=sentences(cause.evidence, note))
        elif e.experiments.obstacle:  # a cause of a higher rank may have gone untested
            cause = replace(cause, confirmed=False)
    return Conclusion(cause, weights_fail=None if check.lies_in is LiesIn.ANY else e.weights_fail)


def named_at_once(causes: Sequence[Cause], e: Evidence) -> RootCause | None:
    """Name the cause of a jump of the loss, if the numbers alone show it."""
    return next(_fitting((check for check in _by_rank(causes) if check.shows_at_once), e), (None, None))[1]


def _by_rank(causes: Sequence[Cause]) -> list[Cause]:
    return sorted(causes, key=lambda check: -check.rank)


def _fitting(causes: Iterable[Cause], e: Evidence) -> Iterator[tuple[Cause, RootCause]]:
    for check in causes:
        if cause := check.run(e):
            yield check, cause


def _ruled_out(e: Evidence) -> str:
    if e.unprovoked_jump is not None and e.finding.kind == "divergence":
        return (
            f"The cause is unknown. The loss jumped at step {e.shown(e.unprovoked_jump)}, after ordinary updates. If "
            "the data or the task was meant to change there, call guard.reset_detector() at that point."
        )
    if e.weights_fail:
        others = "No sign was found of a high learning rate, steady growth, bad optimizer state or overwritten weights."
        return sentences("The cause is unknown, but it is not this batch.", e.on_good_batches, others)
    return sentences("The cause is unknown.", e.on_good_batches or "No earlier batch could be replayed.")


def _is_healthy_rise(e: Evidence) -> bool:
    if ascends_on_purpose(e.history) or _began_with_lucky_batches(e):
        return True
    return _returns_to_zero(e) or _is_harder_data(e) or _is_restart(e)


def _began_with_lucky_batches(e: Evidence) -> bool:
    """Return whether the loss is level, and has always been either at its lowest or high, as a saturated model's is."""
    losses = [metrics.loss for metrics in e.trend.recent if metrics.loss is not None]
    lowest, half = min(losses, default=0.0), len(losses) // 2
    span = max(losses, default=0.0) - lowest
    if not half or e.history.detector.baseline.start - lowest > 1e-3 * span:
        return False
    return all(
        sum(loss - lowest < 1e-3 * span for loss in part) >= half / 8 <= sum(loss - lowest > span / 2 for loss in part)
        for part in (losses[:half], losses[half:])
    )


def _returns_to_zero(e: Evidence) -> bool:
    """Return whether the loss is a difference that the run drives to zero, as in contrastive divergence.

    Such a loss comes back from below at an even pace. One that is minimised rises with its gradient, or by a jump.
    """
    trend, now, norms = e.trend, e.trend.recent_loss, [metrics.grad_norm or 0.0 for metrics in e.trend.recent]
    if now is None or not trend.best < now < min(trend.noise, trend.first + trend.noise) or e.lr_before_rise:
        return False
    has_cause = e.history.stale or (e.history.trouble and e.history.trouble[1])
    return trend.best < 0 and not has_cause and 0 < median(norms[-5:]) <= trend.grad_norm


def _is_harder_data(e: Evidence) -> bool:
    """Return whether the loss has risen because the data has become harder, and the model is coping with it."""
    trend, onset, now = e.trend, e.finding.onset or 0, e.trend.recent_loss
    if e.lies_in is not LiesIn.BATCH or e.outlier or now is None:
        return False
    since = [metrics.loss for metrics in trend.recent if metrics.step > onset and metrics.loss is not None]
    is_falling = bool(since) and now - trend.best < 0.7 * (median(sorted(since)[-5:]) - trend.best)
    # Corrupt labels take the loss back to that of an untrained model. Harder data leaves some of the progress.
    keeps_progress = now < trend.untrained - 0.25 * (trend.untrained - trend.best)
    # Corruption starts at once. A slow rise comes from a schedule of the data or of the loss's weights.
    if e.history.trouble is None and now < trend.first + 2 * trend.first_size:
        return True
    return (is_falling and e.has_new_shape) or (keeps_progress and (is_falling or not e.weights_fail))


def _is_restart(e: Evidence) -> bool:
    """Return whether a schedule has gone back up to a rate at which the run has learned before, and learns on."""
    trend, lr, now = e.trend, e.metrics.lr or 0.0, e.trend.recent_loss
    earlier = e.history.stale or (e.history.trouble and e.history.trouble[1])
    if now is None or (earlier and earlier.kind != "learning_rate"):
        return False
    return 2 * trend.best_lr < lr <= 1.05 * trend.proven_lr and now < (trend.untrained + trend.best) / 2
