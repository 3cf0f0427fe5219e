"""Says whether a run failed: from the detector's events, and from what only the whole log shows."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress
from statistics import median
from typing import NamedTuple

from surefoot._detect import Detector, Event
from surefoot._errors import UsageError
from surefoot._logs.curve import Curve
from surefoot._logs.short_rises import final_rise
from surefoot._logs.skips import skips_failure, skips_sentence

_OPENING_ROWS = 20  # the detector is still learning what is normal
_SHORT_ROWS = 30
_LASTING_ROWS = 3
_LASTING_SHARE = 0.05
# Heights of a rise, in the units of `Rise.height`.
_SPIKE, _TALL, _EXTREME = 3, 10, 100
_UNFINISHED = "The log ends in a rise that is too short to judge."


class Verdict(NamedTuple):
    """What was found in one run. `failure` is None unless the run failed, or ends far above its best loss."""

    curve: Curve
    events: list[Event]
    failure: str | None
    notes: list[str]


def check_runs(curves: Sequence[Curve]) -> list[Verdict]:
    """Return each run's verdict, or refuse if they depend on a guess at which rows belong together."""
    verdicts = [_with_skips(_check(curve) if curve.steps else Verdict(curve, [], None, [])) for curve in curves]
    guesses = [verdict for verdict in verdicts if verdict.curve.is_guess]
    non_finite = any(event.kind == "non_finite" for verdict in verdicts for event in verdict.events)
    if len({verdict.failure is None for verdict in guesses}) > 1 and not non_finite:
        name = next(verdict.curve.name for verdict in guesses if verdict.failure)
        raise UsageError(
            f"The log has several losses for each step, and only some of them diverge ({name}). Name the column that "
            "tells them apart with --by, or pass --repeats run if all are training losses."
        )
    return verdicts


def _with_skips(verdict: Verdict) -> Verdict:
    counts = verdict.curve.counts
    if failure := skips_failure(counts):
        return verdict._replace(failure=" ".join(filter(None, (failure, verdict.failure))))
    if counts and counts[-1].skips:
        verdict.notes.append(": ".join(filter(None, (verdict.curve.name, skips_sentence(counts)))))
    return verdict


def _check(curve: Curve) -> Verdict:
    detector = Detector()
    events = list(filter(None, map(detector.update, curve.steps, curve.losses, curve.grad_norms)))
    notes = list(_limits(curve))
    if restarts := [event for event in events if _is_warm_restart(curve, event)]:
        notes.append("The loss rose when the learning rate schedule restarted and then came back: counted as a spike.")
        events = [event._replace(kind="spike") if event in restarts else event for event in events]
    events += _replaced_failure(curve)

    finite = list(map(math.isfinite, curve.losses))
    steps, losses = list(compress(curve.steps, finite)), list(compress(curve.losses, finite))
    events += _opening_spikes(steps, losses, events)
    failure = None
    if all(event.kind == "spike" for event in events):
        rows, level, height = final_rise(losses)
        serious = rows >= _LASTING_ROWS or height >= _TALL
        if height >= _EXTREME or (serious and rows >= _LASTING_SHARE * len(losses)):
            events.append(Event("divergence", steps[-1], steps[-rows - 1], losses[-1], level))
        elif serious:
            failure = f"{_UNFINISHED} The loss went from {level:.4g} to {losses[-1]:.4g}, and has not come back."
        elif height >= _SPIKE or detector.unsettled:
            notes.append(_UNFINISHED)
    events.sort(key=lambda event: event.step)
    if first := next((event for event in events if event.kind != "spike"), None):
        failure = _describe(curve, first) + _learning_rate(curve, first)
    return Verdict(curve, events, failure or _never_updated(curve, losses), notes)


def _limits(curve: Curve) -> Iterator[str]:
    if (count := len(curve.steps)) < _SHORT_ROWS:
        found = "a loss that doubles" if count > _LASTING_ROWS else "a very large rise"
        yield f"The log is short ({count} logged), so only non-finite values and {found} can be found."
    overflows = [
        step
        for step, loss, norm in zip(curve.steps, curve.losses, curve.grad_norms, strict=True)
        if norm and not math.isfinite(norm) and math.isfinite(loss)
    ]
    if overflows:
        yield (
            f"Rows with a finite loss and a non-finite gradient norm: {len(overflows):,}, the first at "
            f"{curve.where(overflows[0])}. Loss scaling in fp16 causes a few, so they count only if they last."
        )


def _is_warm_restart(curve: Curve, event: Event) -> bool:
    """Whether the learning rate went back up to a value that it had before, and the loss recovered."""
    if event.kind != "divergence" or not any(curve.learning_rates):
        return False
    onset, now = curve.index(event.onset), curve.index(event.step)
    earlier = [rate for rate in curve.learning_rates[: onset + 1] if rate is not None]
    raised = max(filter(None, curve.learning_rates[onset : now + 1]), default=0)
    if not earlier or not 2 * min(earlier[earlier.index(max(earlier)) :]) < raised <= 1.01 * max(earlier):
        return False
    return sum(loss <= event.baseline for loss in curve.losses[now:]) >= _LASTING_ROWS


def _replaced_failure(curve: Curve) -> Iterator[Event]:
    """Yield the first step of each stretch of non-finite losses that a resume has replaced."""
    for step, loss in sorted(curve.replaced.items()):
        index = curve.index(step)
        if math.isfinite(curve.losses[index]) and not (index and curve.steps[index - 1] in curve.replaced):
            yield Event("non_finite", step, step, loss, math.nan)


def _opening_spikes(steps: list[int], losses: list[float], known: list[Event]) -> list[Event]:
    spikes: list[Event] = []
    for end in range(_LASTING_ROWS + 1, min(len(losses), _OPENING_ROWS) + 1):
        rows, level, height = final_rise(losses[:end])
        onset = steps[end - max(rows, 1)]
        if height >= _SPIKE and not any(
            event.onset <= steps[end - 1] and onset <= event.step for event in known + spikes
        ):
            spikes.append(Event("spike", steps[end - 1], onset, losses[end - 1], level))
    return spikes


def _describe(curve: Curve, event: Event) -> str:
    place, onset = curve.where(event.step), curve.where(event.onset)
    if event.kind == "divergence":
        return f"The run diverged, which was clear at {place}. Resume from a checkpoint before {onset}."
    value = "gradient norm" if math.isfinite(event.loss) else "loss"
    since = f" The problem began at {onset}." if event.onset < event.step else ""
    resumed = event.step in curve.replaced and math.isfinite(curve.losses[curve.index(event.step)])
    return f"The {value} was not finite at {place}.{since}{' A later row replaces that step.' if resumed else ''}"


def _learning_rate(curve: Curve, event: Event) -> str:
    rates = [rate for rate in curve.learning_rates[: curve.index(event.onset) + 2] if rate is not None]
    if not rates:
        return ""
    rising = len(rates) > 1 and rates[-1] > rates[-2]
    return f" The learning rate was {rates[-1]:.3g}{' and rising' if rising else ''}."


def _never_updated(curve: Curve, losses: list[float]) -> str | None:
    """A small learning rate may be printed as 0, so the loss must not have fallen either."""
    third = len(losses) // 3
    if third < _LASTING_ROWS or any(curve.learning_rates) or 0 not in curve.learning_rates:
        return None
    if median(losses[-third:]) < median(losses[:third]) - abs(median(losses[:third])) / 100:
        return None
    return "The model did not train: the learning rate is 0 throughout, and the loss does not fall."
