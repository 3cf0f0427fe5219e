"""Tells apart the reasons for which a step comes again: another run, another epoch, or a resume."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from operator import le, lt
from typing import Literal

from surefoot._errors import UsageError
from surefoot._logs.curve import Curve
from surefoot._logs.names import always_names_a_run
from surefoot._logs.rows import Rows
from surefoot._logs.skips import Count

Repeats = Literal["run", "epoch", "resume"]

_RESUME_TIES = 2  # a resume may log its checkpoint's step again, but not one step after another


@dataclass
class _Run:
    places: dict[int, int] = field(default_factory=dict)  # by step
    replaced: list[tuple[int, int]] = field(default_factory=list)  # steps and places
    renumbered: bool = False


def split_runs(rows: Rows, repeats: Repeats | None, counts: list[list[Count]]) -> list[Curve]:
    """Return each run's curve. `repeats` says what a step that comes again means where the log does not."""
    if rows.epochs and not rows.epochs.keys() >= rows.losses.keys():  # an epoch holds until the next one is named
        epoch = next(iter(rows.epochs.values()))
        rows.epochs = {place: (epoch := rows.epochs.get(place, epoch)) for place in rows.losses}
    unit = "step" if rows.steps else _count_steps(rows)
    found = []
    for label, labelled in _by_label(rows).items():
        series = [labelled] if repeats in ("epoch", "resume") else _by_turn(rows, labelled)
        for turn, places in enumerate(series, 1):
            runs = list(_by_restart(rows, places, repeats, may_sort=unit != "row"))
            for number, run in enumerate(runs, 1):
                parts = (label, f"value {turn} of each step" * (len(series) > 1), f"run {number}" * (len(runs) > 1))
                found.append((", ".join(filter(None, parts)), run, len(series) > 1 and not repeats))
    if unit == "step" and any(run.renumbered for _, run, _ in found):
        rows.notes.append("The steps start again with each epoch, so they were counted through.")
    if replaced := sum(len(run.replaced) for _, run, _ in found):
        rows.notes.append(f"Rows that a later row with the same step replaces, as after a resume: {replaced:,}.")
    curves = [_curve(rows, name, run, unit, is_guess=is_guess) for name, run, is_guess in found]
    return _with_counts(curves, [run for _, run, _ in found], counts) if counts else curves


def _with_counts(curves: list[Curve], runs: list[_Run], counts: list[list[Count]]) -> list[Curve]:
    """Give each run's counts to the curve with the last loss before they end. With none left, they stand alone."""
    owners = {place: index for index, run in enumerate(runs) for place in run.places.values()}
    places = sorted(owners)
    for own in sorted(counts, key=lambda own: own[-1].place):
        index = owners[places[max(bisect(places, own[-1].place) - 1, 0)]]
        if curves[index].counts:
            curves.append(Curve.without_losses(f"run {len(curves) + 1}", own))
            continue
        # Lightning logs each skip at once, so the steps that only a later loss shows had none.
        step, place = next(reversed(runs[index].places.items()))
        goes_on = curves[index].unit == "step" and place > own[-1].place and step > own[-1].steps
        curves[index] = replace(curves[index], counts=own + [own[-1]._replace(steps=step)] * goes_on)
    return curves


def _count_steps(rows: Rows) -> str:
    """Number the losses by epoch if each has its own, or else by row within their epoch. Return the unit."""
    epochs = [rows.epochs.get(place, math.nan) for place in rows.losses]
    keys = zip(epochs, *_labels(rows, list(rows.losses)).values(), strict=True)
    groups = [len(list(group)) for _, group in groupby(keys)]
    if len(groups) == len(epochs) and all(epoch.is_integer() for epoch in epochs):
        rows.steps, rows.epochs = dict(zip(rows.losses, map(int, epochs), strict=True)), {}
        return "epoch"
    if not all(map(math.isfinite, epochs)) or _is_sorted(epochs, le):
        groups = [len(epochs)]
    rows.steps = dict(zip(rows.losses, (row for size in groups for row in range(1, size + 1)), strict=True))
    rows.notes.append("No column is named like a step, so rows were counted. Choose one with --step.")
    return "row"


def _labels(rows: Rows, places: list[int]) -> dict[str, list[str]]:
    """Return the labels that vary, but not from each row to the next as a batch's seed does."""
    labels = {name: [str(cells.get(place, "")) for place in places] for name, cells in rows.labels.items()}
    if rows.chosen.by:
        return {rows.chosen.by: labels.get(rows.chosen.by, [""] * len(places))}
    return {name: cells for name, cells in labels.items() if 1 < len(set(cells)) <= len(places) / 2}


def _by_label(rows: Rows) -> dict[str, list[int]]:
    places = list(rows.losses)
    labels = _labels(rows, places)
    if labels and not rows.chosen.by and len({_time(rows, place) for place in places}) == len(places):
        labels = {name: cells for name, cells in labels.items() if always_names_a_run(name)}  # and not its phases
    if not labels:
        return {"": places}
    groups = defaultdict(list)
    for place, cells in zip(places, zip(*labels.values(), strict=True), strict=True):
        groups[cells].append(place)
    return {", ".join(map(" ".join, zip(labels, cells, strict=True))): group for cells, group in groups.items()}


def _by_turn(rows: Rows, places: list[int]) -> list[list[int]]:
    """Separate series that take turns at each step, such as ranks or micro-batches."""
    if _is_sorted([rows.steps[place] for place in places], lt):
        return [places]
    series: defaultdict[int, list[int]] = defaultdict(list)
    for _, group in groupby(places, lambda place: _time(rows, place)):
        tied = list(group)
        if len(tied) > 1 and len({rows.losses[place] for place in tied}) == 1:  # one line, logged twice
            del tied[1:]
        for turn, place in enumerate(tied):
            series[turn].append(place)
    if len(series.get(1, ())) > _RESUME_TIES:
        return list(series.values())
    return [sorted(place for turn in series.values() for place in turn)]


def _by_restart(rows: Rows, places: list[int], repeats: Repeats | None, *, may_sort: bool) -> Iterator[_Run]:
    steps = [rows.steps[place] for place in places]
    if _is_sorted(steps, lt):
        yield _Run(dict(zip(steps, places, strict=True)))
        return
    if may_sort and len({_time(rows, place) for place in places}) == len(places):
        places = sorted(places, key=lambda place: _time(rows, place))
    run, first, last, offset = _Run(), places[0], places[0], 0
    offsets: dict[float, int] = {}  # by epoch, so that a resume finds its place among steps that were counted through
    for place in places:
        (epoch, step), (last_epoch, last_step) = _time(rows, place), _time(rows, last)
        if place != first and (step <= last_step or epoch < last_epoch):
            meaning = "epoch" if epoch > last_epoch and epoch not in offsets else repeats
            meaning = meaning or _meaning(rows, first, last, place)
            if meaning == "run" and epoch <= last_epoch:
                yield run
                run, first, offset, offsets = _Run(), place, 0, {}
            elif meaning == "epoch":
                offset, run.renumbered = offset + last_step + (step == 0), True
            else:
                offset = offsets.get(epoch, offset)
        offsets[epoch], last = offset, place
        if step + offset in run.places:
            run.replaced.append((step + offset, run.places[step + offset]))
        run.places[step + offset] = place
    run.places = dict(sorted(run.places.items()))
    yield run


def _meaning(rows: Rows, first: int, last: int, place: int) -> Repeats:
    """Steps that go back part of the way are a resume. If they start over, the loss shows whether the model did."""
    if not _time(rows, last) > _time(rows, place) <= _time(rows, first):
        return "resume"
    start, before, now = (rows.losses[row] for row in (first, last, place))
    if first in rows.epochs or not math.isfinite(start + before + now):
        return "run"
    if abs(now - before) <= abs(now - start):
        return "epoch"
    if abs(now - start) <= max(abs(start - before), abs(start)) / 2:
        return "run"
    raise UsageError(
        f"the steps start again at {rows.unit} {place}, where the loss goes from {before:.4g} to {now:.4g}. Say what "
        "begins there with --repeats run, epoch or resume, or name the column that tells runs apart with --by."
    )


def _time(rows: Rows, place: int) -> tuple[float, int]:
    return rows.epochs.get(place, -1), rows.steps[place]


def _is_sorted(values: Sequence[float], order: Callable[[float, float], bool]) -> bool:
    return all(map(order, values, islice(values, 1, None)))


def _curve(rows: Rows, name: str, run: _Run, unit: str, *, is_guess: bool) -> Curve:
    places = list(run.places.values())
    return Curve(
        name=name,
        steps=list(run.places),
        losses=[rows.losses[place] for place in places],
        grad_norms=list(map(rows.grad_norms.get, places)),
        learning_rates=list(map(rows.learning_rates.get, places)),
        epochs=list(map(rows.epochs.get, places)) if run.renumbered or unit == "row" else [],
        replaced={step: rows.losses[place] for step, place in run.replaced if not math.isfinite(rows.losses[place])},
        unit=unit,
        is_guess=is_guess,
        columns=rows.chosen,
        notes=rows.notes,
    )
