"""Questions about the loss: whether it has jumped, has diverged, or has never come down from a bad start."""

import math
from collections.abc import Sequence

from surefoot._checks.check import Cause, Suspicion, did_not_apply, passed, warning
from surefoot._checks.conclusion import conclude, named_at_once
from surefoot._checks.evidence import Evidence
from surefoot._checks.experiments import Experiments
from surefoot._checks.history import History
from surefoot._records import Verdict
from surefoot._step import Finding, StepState

# A jump that nobody has reported is examined after this many steps at the soonest, and twice as many the next time.
_FIRST_WAIT, _LONGEST_WAIT = 8, 1024
# Without an experiment, only a loss this many times the first shows that the start has failed.
_FAILED_START_FACTOR = 100
_STEEP = 5.0
_DAMAGE = ("weights_changed", "optimizer_state")
# The detector needs a baseline, and then a rise that lasts.
_LEAST_STEPS = 15
_TOO_EARLY = did_not_apply(f"It needs the loss of {_LEAST_STEPS} steps.")
_NO_DIVERGENCE = passed("The loss has not diverged.")


def rise(step: StepState, history: History) -> Finding | Verdict:
    if (event := history.event) is None:
        return _TOO_EARLY if history.trend.steps < _LEAST_STEPS else _NO_DIVERGENCE
    if event.kind == "divergence":
        return _divergence(history, event.onset, event.baseline, event.loss)
    harm = f"the loss spiked to {event.loss:.4g} from {event.baseline:.4g}"
    return Finding(kind="spike", harm=harm, harmful=False, onset=event.onset)


def failed_start(step: StepState, history: History) -> Suspicion | None:
    """A divergence may begin before there is a baseline, as at a bad start or a bad resume."""
    trend, event = history.trend, history.event
    if history.has_diverged or (event and event.kind == "divergence") or not (factor := trend.failed_start()):
        return None
    onset = trend.recent[0].step

    def test(experiments: Experiments) -> Finding | None:
        # The first batch may just have been an easy one, in which case it still is.
        first = history.first_batch
        if first and (outcome := experiments.run(first)):
            has_failed = not trend.times_first(trend.first + outcome.loss - first.loss) < math.sqrt(factor)
        else:
            has_failed = factor > _FAILED_START_FACTOR
        return _divergence(history, onset, trend.first, trend.recent[-1].loss or 0.0) if has_failed else None

    return Suspicion(f"the loss has stayed above its first value since step {history.shown(onset)}", test, onset)


def _divergence(history: History, onset: int, before: float, now: float) -> Finding:
    harm = f"the loss has diverged since step {history.shown(onset)}, from {before:.4g} to {now:.4g}"
    return Finding(kind="divergence", harm=harm, onset=onset)


def jump(causes: Sequence[Cause], step: StepState, history: History) -> Suspicion | None:
    """Note what a jump of the loss shows. By the time that it is a divergence, that evidence will be gone."""
    trend, (_, loss, grad_norm, _) = history.trend, history.metrics
    if loss is None or not trend.steps:
        return None
    if trend.is_unusual(grad_norm):
        history.layers.sample_soon()
    if history.trouble:
        if step.number > history.trouble[0] and trend.is_calm(loss):
            history.trouble = None
            history.concluded.clear()
        return None
    due, wait = history.next_jump
    has_jumped = loss - trend.level > trend.margin + max(trend.level - trend.best, 0) / 4
    if not history.detector.baseline.rows:  # the noise is not known yet, and the loss's size may be a constant
        has_jumped |= loss > trend.level and (grad_norm or 0) > _STEEP * (trend.recent[-1].grad_norm or math.inf)
    if step.number < due or not has_jumped:
        return None
    wait = min(2 * wait, _LONGEST_WAIT) if due and step.number < due + 4 * wait else _FIRST_WAIT
    history.next_jump = step.number + wait, wait
    history.sample_now(history.metrics)
    finding = Finding(kind="spike", harm="the loss jumped", harmful=False, onset=step.number)
    cause = history.contained(lambda: named_at_once(causes, Evidence(Experiments(step, history, None), finding)))
    history.begin_trouble(step.number, cause)
    history.may_be_damaged |= bool(cause and cause.kind in _DAMAGE)

    def test(experiments: Experiments) -> Finding | None:
        history.trouble = step.number, None
        tested = conclude(causes, Evidence(experiments, finding)).cause
        history.trouble = step.number, tested if experiments.count else cause
        is_damage = tested is not None and tested.confirmed and tested.kind in _DAMAGE
        return (
            warning("the loss has jumped, and the run has lost its progress", tested) if tested and is_damage else None
        )

    # Such damage may heal before it is a divergence, but it has cost the run its progress all the same.
    is_deep = loss - trend.best > 0.7 * (trend.untrained - trend.best)
    if is_deep and any(history.components.ranks.gather(bool(cause and cause.kind in _DAMAGE)).values()):
        return Suspicion(f"the loss jumped to {loss:.4g} as the weights changed", test)
    return None
