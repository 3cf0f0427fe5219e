"""Incidents in a terminal. Every string goes through `_text`, so none is read as markup or a control code."""

from textwrap import indent

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from surefoot._records import Diagnosis
from surefoot._records.text import printable
from surefoot._report import runs, tables
from surefoot._report.contents import Contents

_MAX_TENSORS = 20
_COLORS = {"healthy": "green", "recovered": "blue", "warned": "yellow", "lost": "red"}


def print_contents(console: Console, contents: Contents) -> None:
    """Print the runs, an overview, the bad rows and each incident; for a single incident, also its tensors."""
    contents = contents.as_shown()
    incidents, groups = contents.incidents, contents.groups
    for run in contents.runs[-1:]:
        console.print(_text(runs.headline(run)), style=f"bold {_COLORS[run.outcome]}", soft_wrap=True)
        console.print(_text(indent("\n".join(runs.details(run)), "  ")), soft_wrap=True)
        console.print()
    _print_table(console, runs.earlier(contents.runs), "Earlier runs")
    if len(incidents) != 1:
        # A run's own counts stand above, and are higher where repeats were not saved.
        saved = " saved" * bool(incidents and contents.runs)
        console.print(_text(f"{tables.tally(incidents).capitalize()}{saved}."))
    if not (incidents or contents.runs):
        console.print(runs.NONE, highlight=False, soft_wrap=True)
    if len(groups) > 1:
        if main := contents.main:
            console.print(_text(f"{main.message}\n{indent(str(main.root_cause), '  ')}"), soft_wrap=True)
        _print_table(console, tables.overview(groups))
    for group in groups:
        repeats = tables.repeats(group, contents)
        text = _text(f"{group[0]}\n  {repeats}" if repeats else str(group[0]))
        text.stylize("bold", 0, len(printable(group[0].message)))
        console.print(text, soft_wrap=True)  # wrapping would break paths and source lines
        console.print()
    _print_table(console, tables.bad_rows(contents), "Bad rows of the dataset")
    if len(incidents) == 1 and incidents[0].diagnosis:
        _print_evidence(console, incidents[0].diagnosis)


def _print_evidence(console: Console, diagnosis: Diagnosis) -> None:
    _print_table(console, tables.spread(diagnosis, with_source=False), "How it spread")
    suspect, finite = tables.by_health(diagnosis)
    summaries = [*suspect, *finite]
    part = f": {_MAX_TENSORS} of {len(summaries):,}, the bad ones first" if summaries[_MAX_TENSORS:] else ""
    _print_table(console, tables.tensors(summaries[:_MAX_TENSORS]), f"Tensors{part}")


def _print_table(console: Console, table: tables.Table, title: str | None = None) -> None:
    if not table.rows:
        return
    if title:
        console.print(_text(title), style="bold")
    columns = (rich.table.Column(heading, overflow="fold") for heading in table.headings)
    grid = rich.table.Table(*columns, box=box.SIMPLE_HEAD)
    for row in table.rows:
        grid.add_row(*map(_text, row))
    console.print(grid)


def _text(text: str) -> Text:
    return Text(printable(text))
