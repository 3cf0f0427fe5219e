"""What a scheduler is about to do: cut the learning rate of a run that is improving, or start its schedule again."""

import math
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import ExponentialLR, MultiplicativeLR, ReduceLROnPlateau

from surefoot._checks.check import note, passed, warning
from surefoot._checks.history import History, Reading
from surefoot._records import RootCause, Verdict
from surefoot._step import Finding

_HARM = "a plateau scheduler is cutting the learning rate while the run improves"
_MOST_READINGS = 256
# Beyond this size of a validation set, any few float32 values are ratios of counts by chance.
_MOST_ROWS, _ROUNDING = 50_000, 1e-7
#: How much of its size a metric must have lost, or of its distance from a perfect score, to have clearly moved.
_CLEAR_CHANGE = 0.25
# A plateau scheduler that gets each batch's loss is reported once the rate has fallen to this share of its start.
_NOISY_READINGS, _COLLAPSED_RATE = 20, 0.02


def plateau(scheduler: Any, metric: Any, history: History) -> Finding | Verdict | None:
    if not isinstance(scheduler, ReduceLROnPlateau) or metric is None or not math.isfinite(value := float(metric)):
        return None
    readings, trend = history.plateaus.setdefault(id(scheduler), []), history.trend
    if len(readings) >= _MOST_READINGS or not trend.steps:
        return None
    readings.append(Reading(value, trend.steps, trend.level, history.rates[-1]))
    is_worse = value >= scheduler.best if scheduler.mode == "min" else value <= scheduler.best
    floors = zip(history.optimizer.param_groups, scheduler.min_lrs, strict=False)
    will_cut = is_worse and scheduler.num_bad_epochs >= scheduler.patience and not scheduler.cooldown_counter
    if not (will_cut and any(group["lr"] > floor for group, floor in floors)):
        return passed("The plateau scheduler has not cut the rate of a run that was improving.")
    return _follows_noise(readings, history) or _has_wrong_mode(scheduler, readings)


def _has_wrong_mode(scheduler: ReduceLROnPlateau, readings: list[Reading]) -> Finding | Verdict | None:
    """Overfitting also makes a metric worse from the start, so the metric itself must show which way is better."""
    first, last, values = readings[0], readings[-1], [reading.metric for reading in readings]
    if len(readings) < 3 or scheduler.best not in values[:2] or not last.loss < first.loss:
        return None
    if scheduler.mode == "min":
        perfect = 1 if max(values) <= 1 else 100
        has_moved = first.metric + _CLEAR_CHANGE * (perfect - first.metric) < last.metric <= perfect
        is_certain, kind, mode = _are_shares([value / perfect for value in values]), "an accuracy", "max"
    else:
        is_close = all(math.isclose(reading.metric, reading.loss, rel_tol=0.15) for reading in readings)
        has_moved = last.metric < first.metric - (0.1 if is_close else _CLEAR_CHANGE) * abs(first.metric)
        is_certain, kind, mode = not _are_shares(values) and _follows_loss(readings), "a loss", "min"
    seen = (
        f'ReduceLROnPlateau has mode="{scheduler.mode}". Its metric has gone from {first.metric:.4g} to '
        f"{last.metric:.4g} while the training loss fell from {first.loss:.4g} to {last.loss:.4g}."
    )
    if not (has_moved and is_certain):
        return note(f'{seen} That is overfitting, unless the metric needs mode="{mode}".')
    evidence = f"{seen} The metric behaves as {kind} does, so each improvement counts as a plateau."
    return warning(_HARM, RootCause(kind="optimizer_settings", evidence=evidence, fix=f'Pass mode="{mode}".'))


def _are_shares(values: list[float]) -> bool:
    """Return whether all are counts out of one total, as an accuracy is and a loss is not."""
    shares, totals = [value for value in set(values) if 0 < value < 1], np.arange(1, _MOST_ROWS + 1)
    for share in shares:
        totals = totals[np.abs(share * totals - np.rint(share * totals)) <= _ROUNDING * share * totals]
    return len(shares) >= 3 and len(totals) > 0


def _follows_loss(readings: list[Reading]) -> bool:
    metrics, losses = [reading.metric for reading in readings], [reading.loss for reading in readings]
    return bool(np.corrcoef(metrics, losses)[0, 1] > 0.9)


def _follows_noise(readings: list[Reading], history: History) -> Finding | None:
    """Given the loss of each batch, it takes a lucky batch for the best, and cuts the rate again and again."""
    first, last = readings[0], readings[-1]
    is_per_update = last.steps - first.steps == len(readings) - 1
    if not is_per_update or last.rate > _COLLAPSED_RATE * first.rate:
        return None
    before = [reading.metric for reading in readings if reading.rate >= first.rate][-2 * _NOISY_READINGS :]
    changes = [later.metric - earlier.metric for earlier, later in pairwise(readings[-_NOISY_READINGS:])]
    # With one update for each epoch, the metric stands still once the rate is this low.
    is_noisy = 0.25 < fmean(change > 0 for change in changes) < 0.75
    noise, half = median(map(abs, changes)), len(before) // 2
    if not (is_noisy and half and noise > 0.02 * abs(last.metric)):
        return None
    if not (then := fmean(before[:half])) - (now := fmean(before[half:])) > 2 * noise / math.sqrt(half):
        return None
    cause = RootCause(
        kind="optimizer_settings",
        evidence=f"ReduceLROnPlateau is stepped at every update, with a metric that changes by {noise:.2g} from batch "
        f"to batch. It has cut the rate from {first.rate:.3g} to {last.rate:.3g} in {len(readings)} steps. Up to the "
        f"first cut, the metric's mean was still falling, from {then:.4g} to {now:.4g}.",
        fix="Call scheduler.step(metric) once for each epoch, with a mean over the epoch or the validation set.",
    )
    return warning(_HARM, cause)


def schedule_not_resumed(scheduler: Any, epoch: Any, history: History) -> Finding | None:
    """The optimizer was loaded after its scheduler was built. A new schedule that is meant is built afterwards."""
    has_no_position = isinstance(scheduler, (ReduceLROnPlateau, ExponentialLR, MultiplicativeLR))
    if has_no_position or epoch is not None or scheduler.last_epoch != 0:
        return None
    optimizer = history.optimizer
    state = next(iter(optimizer.state.values()), None)
    done = int(state.get("step", 0)) if isinstance(state, dict) else 0
    was_loaded = history.state_replaced is not None and history.state_replaced[1] == "loaded"
    own, loaded = float(scheduler.get_last_lr()[0]), float(optimizer.param_groups[0]["lr"])
    if not was_loaded or done <= history.layers.updates or math.isclose(own, loaded, rel_tol=0.2):
        return None
    cause = RootCause(
        kind="not_loaded",
        evidence=f"The optimizer has been loaded: it has made {done:,} updates, and its learning rate is {loaded:.3g}. "
        f"{type(scheduler).__name__} is at its first step, where the rate is {own:.3g}.",
        fix="Save scheduler.state_dict() with the optimizer's, and load both.",
    )
    return warning("the run has been resumed, but its schedule starts again", cause)
