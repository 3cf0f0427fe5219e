"""Picks the training rows out of a log's columns, with the numbers that belong to each."""

import math
from bisect import bisect
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, Literal

from surefoot._errors import UsageError
from surefoot._logs import names
from surefoot._logs.columns import Columns
from surefoot._logs.names import Choice

Blank = Literal["nan", "skip"]

_LASTING_ROWS = 3


@dataclass
class Rows:
    """Numbers by their place in the file. The keys of `losses` are the training rows, in order."""

    chosen: Choice
    losses: dict[int, float]
    steps: dict[int, int]
    epochs: dict[int, float]
    grad_norms: dict[int, float]
    learning_rates: dict[int, float]
    #: The columns that may tell one run from another.
    labels: dict[str, dict[int, Any]]
    unit: str
    notes: list[str]


def training_rows(columns: Columns, blank: Blank | None) -> Rows:
    """Choose the columns, leave out evaluation, and restore the NaNs that a logger has hidden."""
    if not columns:
        raise UsageError("it holds no logged values.")
    counts = columns.counts()
    chosen = names.choose(columns, counts, columns.asked)
    losses = columns.numbers(chosen.loss)
    if not losses:
        raise UsageError(f"there are no values under {chosen.loss!r}.")
    labels = {name: columns.cells(name) for name in counts if name == chosen.by or name in columns.labels}
    evaluation = _evaluation_rows(labels, losses)
    if left_out := len(evaluation & losses.keys()):
        columns.notes.append(f"Evaluation rows that were left out: {left_out:,}.")
        losses = {place: loss for place, loss in losses.items() if place not in evaluation}
    steps = columns.steps(chosen.step)
    if _is_no_counter(steps, losses, columns):
        chosen, steps = chosen._replace(step=None), {}
    epochs = {p: epoch for p, epoch in _optional(columns, names.epoch_column(counts)).items() if math.isfinite(epoch)}
    rows = Rows(chosen, losses, steps, epochs, {}, {}, labels, columns.unit, columns.notes)

    others = [name for name in counts if name != chosen.loss and names.is_loss_value(name)]
    # The guard logs its counts in rows without a loss.
    accounted = [
        *others,
        *filter(None, (names.guard_column(counts, c) for c in (names.GUARD_SKIPS, names.GUARD_STEPS))),
    ]
    _add_blank_rows(rows, evaluation.union(*map(columns.cells, accounted)), blank)
    if not columns.asked.loss:
        _add_other_losses(rows, {name: _optional(columns, name) for name in others}, evaluation)
    _require_steps(rows, columns)
    rows.grad_norms = _beside_losses(rows, columns.numbers(chosen.grad_norm))
    rows.learning_rates = _beside_losses(rows, _optional(columns, names.learning_rate_column(counts)))
    _read_zeros(rows)
    return rows


def _optional(columns: Columns, name: str | None) -> dict[int, float]:
    """Return a column that the verdict can do without, so that an epoch of "3/10" is no error."""
    with suppress(UsageError):
        return columns.numbers(name)
    return {}


def _evaluation_rows(labels: dict[str, dict[int, Any]], losses: dict[int, float]) -> set[int]:
    """A label that every loss has, such as a run named "test", does not mark evaluation."""
    marked = (
        {p for p, cell in cells.items() if names.split_of(str(cell)) == "evaluation"} for cells in labels.values()
    )
    places = set[int]().union(*(found for found in marked if not found.issuperset(losses)))
    return set() if places.issuperset(losses) else places


def _is_no_counter(steps: dict[int, int], losses: dict[int, float], columns: Columns) -> bool:
    """MLflow's step is always 0 unless one is passed, and console output may mention steps on other lines only."""
    if columns.is_console and 2 * len(losses.keys() & steps.keys()) <= len(losses):
        return not columns.asked.step
    return len(losses) > 1 and not any(steps.values())


def _add_blank_rows(rows: Rows, accounted: set[int], blank: Blank | None) -> None:
    """pandas, some JSON writers and Megatron log a NaN as nothing, so a loss that stops early is suspect."""
    clock = rows.steps or rows.epochs
    if blank == "skip" or len(clock) == len(rows.losses):
        return
    empty = [place for place in clock if place not in rows.losses and place not in accounted]
    logged = list(rows.losses)
    if blank == "nan":
        rows.losses = dict(sorted((rows.losses | dict.fromkeys(empty, math.nan)).items()))
        return
    starts = [bisect(empty, place) for place in logged]
    usual = max((after - before for before, after in pairwise(starts)), default=0)
    seen = set(map(clock.get, logged))
    unseen = [place for place in empty[starts[-1] :] if clock[place] not in seen]
    if len({clock[place] for place in unseen}) >= _LASTING_ROWS * (usual + 1):
        raise UsageError(
            f"the run goes on without a loss from {rows.unit} {unseen[0]}, and some loggers write a NaN that way. "
            "Say what a missing loss means with --blank nan or --blank skip."
        )


def _add_other_losses(rows: Rows, others: dict[str, dict[int, float]], evaluation: set[int]) -> None:
    """Count a non-finite training loss under a second name, such as an epoch's mean, and note any other."""
    for name, values in others.items():
        bad = [place for place, value in values.items() if not math.isfinite(value)]
        alone = [place for place in bad if place not in rows.losses and place not in evaluation]
        if alone and names.is_plain_loss(name):
            rows.losses = dict(sorted((rows.losses | {alone[0]: values[alone[0]]}).items()))
            if rows.steps:
                rows.steps.setdefault(alone[0], _step_before(rows, alone[0]))
        if bad and (alone or math.isfinite(rows.losses.get(bad[0], 0))):
            rows.notes.append(f"{name!r} is not finite in {rows.unit} {bad[0]}.")


def _require_steps(rows: Rows, columns: Columns) -> None:
    if not rows.chosen.step:
        return
    for place in sorted(rows.losses.keys() - rows.steps.keys()):
        if not columns.is_console:
            raise UsageError(f"{rows.unit} {place} has a loss but nothing under {rows.chosen.step!r}.")
        if math.isfinite(rows.losses[place]):  # a summary, or a line of the configuration
            del rows.losses[place]
        else:
            rows.steps[place] = _step_before(rows, place)


def _step_before(rows: Rows, place: int) -> int:
    return next((rows.steps[before] for before in range(place, 0, -1) if before in rows.steps), 0)


def _beside_losses(rows: Rows, values: dict[int, float]) -> dict[int, float]:
    """Move values that have rows of their own to the loss of the same step, in order if the step comes again."""
    if values.keys() <= rows.losses.keys():
        return values
    waiting: defaultdict[int | None, deque[float]] = defaultdict(deque)
    for place, value in values.items():
        if place not in rows.losses and place in rows.steps:
            waiting[rows.steps[place]].append(value)
    for place in rows.losses:
        if place not in values and (queue := waiting.get(rows.steps.get(place))):
            values[place] = queue.popleft()
    return values


def _read_zeros(rows: Rows) -> None:
    """transformers leaves non-finite losses out of its mean, so a failed run logs a loss of zero."""
    zeros = [place for place, loss in rows.losses.items() if loss == 0]
    if failed := [place for place in zeros if not math.isfinite(rows.grad_norms.get(place, 0))]:
        rows.notes.append("A loss of 0 with a non-finite gradient norm was read as NaN, as transformers logs it so.")
    elif len(zeros) >= _LASTING_ROWS and rows.learning_rates and not rows.grad_norms and _is_sudden(rows, zeros):
        failed = zeros
        rows.notes.append("A loss that drops to 0 and stays there was read as NaN, as transformers logs it so.")
    rows.losses.update(dict.fromkeys(failed, math.nan))


def _is_sudden(rows: Rows, zeros: list[int]) -> bool:
    """A loss that has truly reached zero was small before. A run whose every update overflows keeps a rate of 0."""
    losses = list(rows.losses.values())
    before, after = losses[: -len(zeros)], losses[-len(zeros) :]
    if not before:
        return not any(rows.learning_rates.values())
    return not any(after) and median(before[-5:]) > max(before[0] / 50, 0.01)
