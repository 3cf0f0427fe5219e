"""Reads CSV and its relatives."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any, NamedTuple

from surefoot._errors import UsageError
from surefoot._logs.columns import Column, Columns, limit_rows
from surefoot._logs.console import names_a_loss
from surefoot._logs.names import Choice, is_loss, is_wanted, key_and_value
from surefoot._logs.numbers import BLANKS, has_decimal_commas, is_number

_SEPARATORS = ",\t;| "
_LONGEST_LINE = 1_000_000
_HEADER_WITHIN_ROWS, _HEADER_WITHIN_LINES = 200, 10_000
_HEADER_JUDGED_BY_CELLS = 500


class Header(NamedTuple):
    """One way to read a line as the header. Of two, the likelier is the greater."""

    merit: tuple[int, ...]
    line: int
    separator: str
    #: Whether it names the loss, and the row below it is as wide and holds numbers.
    is_clear: bool


def find_header(text: str, asked: Choice) -> Header:
    """Return the likeliest header among the first lines."""
    lines = text.split("\n", _HEADER_WITHIN_LINES)[:_HEADER_WITHIN_LINES]
    return max(_possible_headers(lines, asked), default=Header((), 0, ",", False))


def read_delimited(text: str, found: Header, asked: Choice) -> Columns:
    """Read the table that starts at a header."""
    limit_rows(text.count("\n"))
    lines = text.split("\n")
    if max(map(len, lines)) > _LONGEST_LINE:
        raise UsageError(f"it has a line of more than {_LONGEST_LINE:,} characters.")
    start, separator = found.line, found.separator
    columns = Columns(asked, "line")
    columns.decimal_comma = separator == ";" or (separator != "," and has_decimal_commas(text))
    reader = _reader(islice(lines, start, None), separator)
    try:
        header = [name.strip() for name in next(reader)]
        below = [_cells(line, separator) for line in lines[start + 1 : start + _HEADER_WITHIN_ROWS]]
        kept = _kept_columns(header, below, columns)
        width, (key, _) = len(header), kept[0] if kept else (0, None)
        appends = [(index, column.places.append, column.cells.append) for index, column in kept]
        for row in reader:
            line = start + reader.line_num
            if not row or row[0].startswith("#"):
                continue
            if len(row) != width:
                row = _fitted(row, width, line)
            if row[key] == header[key]:  # a resumed run writes its header again
                if [name.strip() for name in row] != header:
                    raise UsageError(f"line {line} starts a table with other columns. Check each table by itself.")
                continue
            for index, add_place, add_cell in appends:
                if (cell := row[index].strip()) not in BLANKS:
                    add_place(line)
                    add_cell(cell)
    except csv.Error as error:
        raise UsageError(f"line {start + reader.line_num} is not valid CSV: {error}.") from error
    return columns


def _reader(lines: Iterable[str], separator: str) -> Any:
    # Strict, or an unclosed quote would swallow the rest of the log in silence.
    return csv.reader(map(str.rstrip, lines), delimiter=separator, skipinitialspace=True, strict=True)


def _possible_headers(lines: list[str], asked: Choice) -> Iterator[Header]:
    opening = list(islice((index for index, line in enumerate(lines) if line.strip()), _HEADER_WITHIN_ROWS))
    for separator in _SEPARATORS:
        rows = [(index, cells) for index in opening if any(cells := _cells(lines[index], separator))]
        for (index, cells), (_, below) in pairwise([*rows, (0, [])]):
            above_numbers = [cell for cell, under in zip(cells, below, strict=False) if is_number(under)]
            names = [cell for cell in above_numbers if not is_number(cell)]
            names_loss = any(is_loss(cell, asked) for cell in cells) or all(key_and_value(cells))
            merit = (
                names_loss,
                any(is_wanted(name, asked) for name in names),
                bool(above_numbers),
                len(cells) > 1,
                separator != " ",  # a title splits well at spaces
                len(names),
                -index,
            )
            is_clear = (
                names_loss
                and any(is_wanted(name, asked) for name in names)
                and len(cells) == len(below)
                and (separator != " " or 2 * len(names) >= len(cells))
                and not names_a_loss(lines[index], asked)
            )
            yield Header(merit, index, separator, is_clear)


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(_reader([line], separator))[:_HEADER_JUDGED_BY_CELLS]
    return []


def _kept_columns(header: list[str], below: list[list[str]], columns: Columns) -> list[tuple[int, Column]]:
    if all(is_number(name) for name in header):
        raise UsageError("it has no header. Add a first line that names the columns, such as step,loss.")
    kept = []
    for index, name in enumerate(header):
        if columns.get(name):
            raise UsageError(f"two columns are named {name!r}. Rename one.")
        for cell in {row[index] for row in below if index < len(row)}:
            columns.keep_if_split(name, cell)
        if column := columns[name]:
            kept.append((index, column))
    return kept


def _fitted(row: list[str], width: int, line: int) -> list[str]:
    if any(row[width:]):
        raise UsageError(f"line {line} has {len(row)} cells, but the header has {width}.")
    return row[:width] + [""] * (width - len(row))
