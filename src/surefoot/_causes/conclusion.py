"""From the evidence on a troubled step to its root cause: which rules are tried, and in what order.

The first question is whether the batch or the weights are at fault. Within each, the rules with the more specific
evidence come first, and a high learning rate, which explains almost anything, needs evidence of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from surefoot._causes.evidence import Evidence
from surefoot._causes.rules import computation, data, growth, learning_rate, state
from surefoot._causes.wording import sentences
from surefoot._records import Diagnosis, Hint, RootCause
from surefoot._step import Finding

_NOT_THE_BATCH = "Earlier batches fail on these weights too, so changing this batch or this line will not help."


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

    def repeated_from(self, step: int) -> "Conclusion":
        """Return the conclusion of an earlier step, as it is given for the same trouble again."""
        if not (cause := self.cause):
            return self
        evidence = f"The same trouble was investigated at step {step}. {cause.evidence}"
        return self._replace(cause=replace(cause, evidence=evidence))

    def added_to(self, finding: Finding) -> Finding:
        """Return the finding with this conclusion."""
        diagnosis = finding.diagnosis and self._without_blame(finding.diagnosis)
        return replace(finding, root_cause=self.cause, ruled_out=self.note, diagnosis=diagnosis)

    def _without_blame(self, diagnosis: Diagnosis) -> Diagnosis:
        """Take the blame off the samples, and the advice off the operation, where the weights are what has failed."""
        kind = self.cause and self.cause.kind
        is_weights = self.weights_fail or kind in ("learning_rate", "optimizer_state", "weights_changed", "growth")
        if not is_weights or diagnosis.phase not in ("forward", "backward", None):
            return diagnosis
        hint = diagnosis.hint
        if hint and kind not in ("unsafe_op", "precision"):
            hint = Hint.of(hint).with_explanation(_NOT_THE_BATCH if self.weights_fail else "")
        diagnosis = replace(diagnosis, dataset_indices=None, rows=(), batch_number=None, batch_indices=None)
        return replace(diagnosis, samples=None, cause="model", hint=hint)


def best_founded(found: Sequence[Conclusion]) -> Conclusion:
    """Choose among the ranks' conclusions. Weights that fail anywhere clear every rank's batch."""
    best = max(found, key=lambda c: (c.cause is not None, bool(c.cause and c.cause.confirmed), bool(c.weights_fail)))
    cleared = best.cause is None and any(conclusion.cleared for conclusion in found)
    return best._replace(cleared=cleared, weights_fail=any(conclusion.weights_fail for conclusion in found))


def conclude(evidence: Evidence, earlier: RootCause | None, *, low_precision: bool) -> Conclusion:
    """Name the cause. `earlier` is that of the trouble which the run is already in, if it is known."""
    rules: list[Callable[[Evidence], RootCause | None]]
    precision = [computation.precision] if low_precision else []
    if cause := data.nonfinite_input(evidence) or computation.not_reproduced(evidence) or data.no_labels(evidence):
        return Conclusion(cause)
    is_batch = _batch_is_at_fault(evidence)
    if evidence.finding.kind == "divergence" and (
        _is_harder_data(evidence, is_batch) or _is_restart(evidence, earlier)
    ):
        return Conclusion(cleared=True)
    if is_batch:
        rules = [data.outlier, state.weights_changed, *precision, state.state_does_not_fit]
        rules += [computation.unsafe_op, computation.other_result, data.bad_batch]
    elif earlier and _follows_from(evidence, earlier):
        if evidence.trouble_began is not None and earlier.kind != "stale_gradients":
            earlier = replace(earlier, evidence=f"It began at step {evidence.trouble_began}. {earlier.evidence}")
        return Conclusion(earlier, weights_fail=evidence.weights_fail)
    elif evidence.weights_fail is False and not evidence.own_rise > evidence.harmful_rise:
        rules = [data.outlier]  # only the gradient is far out, or the bad batch is another rank's
    else:
        rules = [growth.unbounded_loss, state.weights_changed, state.state_does_not_fit, *precision]
        rules += [computation.unsafe_op_on_weights, learning_rate.overshoot, learning_rate.raised_learning_rate]
        rules += [learning_rate.large_updates, growth.steady_growth]
    cause = next(filter(None, (rule(evidence) for rule in rules)), None)
    return Conclusion(cause, "" if cause else _ruled_out(evidence), evidence.weights_fail)


def cause_on_sight(evidence: Evidence) -> RootCause | None:
    """Name the cause of a jump of the loss, if the numbers alone show it. The other rules need experiments."""
    return state.weights_changed(evidence) or state.state_does_not_fit(evidence) or data.outlier(evidence)


def _follows_from(e: Evidence, earlier: RootCause) -> bool:
    """Return whether the weights are still suffering from an earlier cause."""
    if e.is_fault and not e.weights_fail and e.was_calm:
        return False
    if earlier.kind != "bad_data":
        return True
    # A run that is becoming unstable fails on its hardest batch first, so a batch must have been far out.
    far_out = 10 * e.trend.grad_norm
    return any(
        (metrics.loss or 0) - e.trend.best > 10 * e.trend.margin or (metrics.grad_norm or 0) > far_out > 0
        for metrics in e.trend.recent
        if metrics.step == e.trouble_began
    )


def _batch_is_at_fault(e: Evidence) -> bool:
    if not e.own_rise > e.harmful_rise and e.trend.steps:
        return False
    if e.good_batches is None:
        return not e.trend.steps  # no update has been made yet
    if e.is_fault and not e.weights_fail:
        return True
    if (earlier := e.rise_on_earlier_weights) is None:
        return not e.weights_fail
    # Training on bad batches harms the weights too, but less than those batches fail on any weights.
    return earlier >= 0.3 * e.own_rise and earlier > max(e.harmful_rise, 1.5 * e.good_batches.rise)


def _ruled_out(e: Evidence) -> str:
    if e.weights_fail:
        others = "No sign was found of a high learning rate, steady growth, bad optimizer state or overwritten weights."
        return sentences("The cause is unknown, but it is not this batch.", e.on_good_batches, others)
    return sentences("The cause is unknown.", e.on_good_batches or "No earlier batch could be replayed.")


def _is_harder_data(e: Evidence, is_batch: bool) -> bool:
    """Return whether the loss has risen because the data has become harder, and the model is coping with it."""
    trend, onset, now = e.trend, e.finding.onset or 0, e.recent_loss
    if not is_batch or e.outlier or now is None:
        return False
    since = [metrics.loss for metrics in trend.recent if metrics.step > onset and metrics.loss is not None]
    is_falling = bool(since) and now - trend.best < 0.7 * (median(sorted(since)[-5:]) - trend.best)
    # Corrupt labels take the loss back to that of an untrained model. Harder data leaves some of the progress.
    keeps_progress = now < trend.first - 0.25 * (trend.first - trend.best)
    # Corruption starts at once. A slow rise comes from a schedule of the data or of the loss's weights.
    if e.trouble_began is None and now < trend.first + 2 * abs(trend.first):
        return True
    return (is_falling and e.has_new_shape) or (keeps_progress and (is_falling or not e.weights_fail))


def _is_restart(e: Evidence, earlier: RootCause | None) -> bool:
    """Return whether a schedule has gone back up to a rate at which the run has learned before, and learns on."""
    trend, lr, now = e.trend, e.metrics.lr or 0.0, e.recent_loss
    if now is None or (earlier and earlier.kind != "learning_rate"):
        return False
    return 2 * trend.best_lr < lr <= 1.05 * trend.proven_lr and now < (trend.first + trend.best) / 2
