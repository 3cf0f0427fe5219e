"""Puts a log's columns together as one loss per step."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeVar

from surefoot._errors import UsageError
from surefoot._logs.columns import Columns
from surefoot._logs.names import Choice, choose, epoch_column
from surefoot._logs.numbers import to_number, to_step

_Number = TypeVar("_Number", int, float)


@dataclass(frozen=True)
class Curve:
    """A run's losses and gradient norms at rising steps, the columns they came from, and notes on them."""

    steps: list[int]
    losses: list[float]
    grad_norms: list[float | None]
    columns: Choice
    notes: list[str]


def assemble(columns: Columns) -> Curve:
    """Choose the columns, and join them by step."""
    if not columns:
        raise UsageError("it holds no logged values.")
    counts = {name: len(column.cells) for name, column in columns.items() if column and column.cells}
    chosen = choose(columns, counts, columns.asked)
    losses = _parse(columns, chosen.loss, to_number)
    norms = _parse(columns, chosen.grad_norm, to_number)
    if not losses:
        raise UsageError(f"there are no values under {chosen.loss!r}.")
    if chosen.step:
        steps = _parse(columns, chosen.step, to_step)
        if (place := min(losses.keys() - steps.keys(), default=None)) is not None:
            raise UsageError(f"{columns.unit} {place} has a loss but nothing under {chosen.step!r}.")
        _count_through_epochs(steps, losses, columns, epoch_column(counts))
    else:
        chosen, steps = _without_steps(columns, chosen, losses, epoch_column(counts))

    loss_at = {steps[place]: loss for place, loss in losses.items()}
    norm_at = {steps[place]: norm for place, norm in norms.items() if place in steps}
    if len(loss_at) < len(losses):
        columns.notes.append(_repeats_note(losses.values(), loss_at.values(), len(losses) - len(loss_at)))
    _mark_dead_steps(loss_at, norm_at, columns.notes)
    order = sorted(loss_at)
    return Curve(order, [loss_at[step] for step in order], list(map(norm_at.get, order)), chosen, columns.notes)


def _parse(columns: Columns, name: str | None, convert: Callable[[Any, bool], _Number]) -> dict[int, _Number]:
    """Return a column's numbers by their place in the file."""
    if not name or not (column := columns[name]):
        return {}
    values: list[_Number] = []
    try:
        values.extend(map(convert, column.cells, repeat(columns.decimal_comma)))
    except ValueError as error:
        raise UsageError(f"{columns.unit} {column.places[len(values)]}, under {name!r}: {error}.") from error
    return dict(zip(column.places, values, strict=True))


def _epochs(columns: Columns, name: str | None) -> dict[int, float]:
    """Return the epochs if they are numbers. Nothing depends on them, so "3/10" is no error."""
    try:
        return _parse(columns, name, to_number)
    except UsageError:
        return {}


def _count_through_epochs(steps: dict[int, int], losses: dict[int, float], columns: Columns, name: str | None) -> None:
    """Renumber steps that start again with each epoch, which would otherwise pass for resumes."""
    logged = [steps[place] for place in losses]
    if logged == sorted(logged):
        return
    epochs = _epochs(columns, name)
    offset, last_step, last_epoch = 0, 0, math.inf
    for place, step in steps.items():
        epoch = epochs.get(place, last_epoch)
        if step < last_step and epoch > last_epoch:
            offset += last_step + (step == 0)
        steps[place], last_step, last_epoch = step + offset, step, epoch
    if offset:
        columns.notes.append("The steps start again with each epoch, so they were counted through.")


def _without_steps(
    columns: Columns, chosen: Choice, losses: dict[int, float], name: str | None
) -> tuple[Choice, dict[int, int]]:
    """Number the losses by epoch if each has its own, or else by row."""
    epochs = {
        place: int(epoch) for place, epoch in _epochs(columns, name).items() if place in losses and epoch.is_integer()
    }
    if len(set(epochs.values())) == len(losses):
        return chosen._replace(step=name), epochs
    columns.notes.append("No column is named like a step, so rows were counted. Choose one with --step.")
    return chosen, {place: row for row, place in enumerate(losses, 1)}


def _repeats_note(logged: Iterable[float], kept: Iterable[float], repeats: int) -> str:
    note = f"Rows that a later row with the same step replaces, as after a resume: {repeats:,}"
    lost = sum(not math.isfinite(loss) for loss in logged) - sum(not math.isfinite(loss) for loss in kept)
    return f"{note} ({lost:,} with a non-finite loss)." if lost else f"{note}."


def _mark_dead_steps(loss_at: dict[int, float], norm_at: dict[int, float], notes: list[str]) -> None:
    """transformers leaves non-finite losses out of its mean, so a dead run logs a loss of zero."""
    overflows = [step for step, norm in norm_at.items() if not math.isfinite(norm) and step in loss_at]
    if dead := [step for step in overflows if loss_at[step] == 0]:
        loss_at.update(dict.fromkeys(dead, math.nan))
        notes.append("A loss of 0 with a non-finite gradient norm was read as NaN, as transformers logs it so.")
    if alive := [step for step in overflows if math.isfinite(loss_at[step])]:
        notes.append(
            f"Rows with a finite loss and a non-finite gradient norm: {len(alive):,}, the first at step "
            f"{min(alive):,}. Loss scaling causes a few, so they count only if they last."
        )
