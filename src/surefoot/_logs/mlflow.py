"""Reads MLflow's metrics: its files of one metric each, and tables with one row per name and value."""

import re
from collections.abc import Mapping
from unicodedata import normalize

from surefoot._errors import UsageError
from surefoot._logs.columns import Columns, limit_rows
from surefoot._logs.names import Choice, is_loss_value, key_and_value

_LINE = re.compile(r"\s*\d{13} \S+ \d+\s")  # milliseconds, value and step


def is_metric_file(text: str) -> bool:
    """Say whether a text starts like a file in a run's `metrics` folder."""
    return bool(_LINE.match(text[:200] + "\n"))


def read_metric_files(texts: Mapping[str, str], asked: Choice) -> Columns:
    """Read the files of one run, given by their metrics' names."""
    columns = Columns(asked, "record")
    place = 0
    for name, text in texts.items():
        limit_rows(text.count("\n"))
        for number, line in enumerate(text.split("\n") if columns[name] else (), 1):
            place += 1
            if len(cells := line.split()) >= 3:
                columns.add_record(place, {name: cells[1], "global_step": cells[2]})
            elif cells:
                raise UsageError(f"line {number} of {name!r} is not a time, a value and a step.")
    return columns


def spread_values(columns: Columns) -> None:
    """Give each name in a table of names and values a column of its own."""
    key, value = key_and_value(columns.counts())
    if not key or not value or any(is_loss_value(name) for name in columns):
        return
    names, values = columns.cells(key), columns.cells(value)
    del columns[key], columns[value]
    taken = set(columns)
    for place, cell in values.items():
        name = normalize("NFKC", str(names.get(place))).lower().rstrip(".")
        if name not in taken:
            columns.add_record(place, {name: cell})
