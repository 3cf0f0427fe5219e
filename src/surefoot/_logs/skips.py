"""Reads how many steps the guard has skipped, and says whether that cost the run.

A skipped step logs no loss, so the curve of such a run looks healthy.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from surefoot._logs.columns import Columns
from surefoot._logs.names import GUARD_SKIPS, GUARD_STEPS, always_names_a_run, guard_column, step_column

_FINAL_STEPS = 50  # skips at the end of a run that count as a failure, however long it was
_RESUMED_STEPS = 10
_ADVICE = "For the cause, run surefoot show on the run's incidents folder."


class Count(NamedTuple):
    """The skips among a run's first `steps`, and the place in the log that says so."""

    steps: int
    skips: int
    place: int = 0

    def since(self, earlier: "Count") -> "Count":
        return Count(self.steps - earlier.steps, self.skips - earlier.skips)

    @property
    def is_most(self) -> bool:
        return 2 * self.skips > self.steps


def read_counts(columns: Columns) -> list[list[Count]]:
    """Return each run's counts, at rising steps."""
    names = columns.counts()
    skips, own_steps = (columns.steps(guard_column(names, name)) for name in (GUARD_SKIPS, GUARD_STEPS))
    if not skips:
        return []
    if len(own_steps) == len(skips):  # TensorBoard and MLflow keep each number in a record of its own
        steps = dict(zip(skips, own_steps.values(), strict=True))
    else:  # earlier versions did not log their steps
        steps = columns.steps(step_column(names)) | own_steps
    by = columns.asked.by
    labels = [columns.cells(name) for name in names if (name == by if by else always_names_a_run(name))]
    labelled = defaultdict(list)
    for place in filter(steps.__contains__, skips):
        label = tuple(str(cells.get(place)) for cells in labels)
        labelled[label].append(Count(max(steps[place], skips[place]), skips[place], place))
    return [_added_up(run) for counts in labelled.values() for run in _runs(counts)]


def _runs(counts: list[Count]) -> Iterator[list[Count]]:
    """Steps that start over are another run. Steps that go back part of the way are a resume, and replace others."""
    run: list[Count] = []
    for count in counts:
        if run and count.steps <= run[0].steps and count.steps < run[-1].steps:
            yield run
            run = []
        while run and run[-1].steps >= count.steps:
            run.pop()
        run.append(count)
    yield run


def _added_up(run: list[Count]) -> list[Count]:
    """A run that resumes without the guard's state counts its skips from 0 again."""
    totals = run[:1]
    for before, count in pairwise(run):
        new = count.skips - before.skips if count.skips >= before.skips else count.skips
        totals.append(count._replace(skips=totals[-1].skips + min(new, count.steps - before.steps)))
    return totals


def skips_failure(counts: list[Count]) -> str | None:
    """Say so if most steps were skipped: of the whole run, of a resumed run's own log, or up to the end."""
    if not counts:
        return None
    first, last = counts[0], counts[-1]
    if last.is_most:
        return f"{skips_sentence(counts)} {_ADVICE}"
    final = Count(0, 0)
    for count in reversed(counts[:-1]):
        if 2 * (stretch := last.since(count)).skips < stretch.steps:
            break
        final = max(final, stretch, key=lambda each: 2 * each.skips - each.steps)
    logged = last.since(first)
    is_resumed = logged.steps >= _RESUMED_STEPS and first.steps > 2 * logged.steps / len(counts)
    for stretch, is_long in ((final, final.steps >= _FINAL_STEPS), (logged, is_resumed)):
        if is_long and stretch.is_most:
            return f"The guard skipped {stretch.skips:,} of the last {stretch.steps:,} steps. {_ADVICE}"
    return None


def skips_sentence(counts: list[Count]) -> str:
    return f"The guard skipped {counts[-1].skips:,} of {counts[-1].steps:,} steps."
