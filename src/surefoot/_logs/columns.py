"""The sparse columns that every format is read into."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any, TypeVar

from surefoot._errors import UsageError
from surefoot._logs.names import Choice, is_label, is_wanted, split_of
from surefoot._logs.numbers import BLANKS, LARGEST_STEP, to_number, to_step

MAX_COLUMNS = 50_000
MAX_ROWS = 5_000_000

_LONGEST_SPLIT = len("validation_set")
_Number = TypeVar("_Number", int, float)


class Column:
    """The cells that are filled, each with the line or entry that it stands in."""

    def __init__(self) -> None:
        self.places: list[int] = []
        self.cells: list[Any] = []


class Columns(dict[str, Column | None]):
    """Every column by name, made on first use; None for those that are not worth keeping.

    `unit` is the format's word for a place, and `notes` collects what the user should know of the reading.
    """

    def __init__(self, asked: Choice, unit: str) -> None:
        super().__init__()
        self.asked, self.unit = asked, unit
        self.decimal_comma = False
        #: Console output has lines of all kinds, so one that does not fit is no error.
        self.is_console = False
        #: The columns that may name a row's run or split.
        self.labels: set[str] = set()
        self.notes: list[str] = []

    def __missing__(self, name: str) -> Column | None:
        if len(self) >= MAX_COLUMNS:
            raise UsageError(f"it has more than {MAX_COLUMNS:,} columns.")
        self[name] = column = Column() if is_wanted(name, self.asked) else None
        if is_label(name):
            self.labels.add(name)
        return column

    def keep_if_split(self, name: str, cell: str) -> Column | None:
        """Start to keep a column, whatever its name, if a cell of it says "train" or "val"."""
        if len(cell) <= _LONGEST_SPLIT and not self.is_console and split_of(cell):
            self[name] = self[name] or Column()
            self.labels.add(name)
        return self[name]

    def add_record(self, place: int, record: Mapping[str, Any], prefix: str = "") -> None:
        """Add one row of named cells. Nested names are joined by slashes, as in `train/loss`."""
        for name, cell in record.items():
            name, kind = prefix + name, type(cell)
            if kind is dict:
                self.add_record(place, cell, f"{name}/")
            elif cell is None or (kind is str and cell in BLANKS):
                self[name]  # so that an error can list it
            elif column := self[name] or (kind is str and self.keep_if_split(name, cell)):
                column.places.append(place)
                column.cells.append(cell)

    def counts(self) -> dict[str, int]:
        """Return the number of cells in each column that has any."""
        return {name: len(column.cells) for name, column in self.items() if column and column.cells}

    def cells(self, name: str) -> dict[int, Any]:
        """Return a column's cells by their place in the file."""
        column = self[name] or Column()
        return dict(zip(column.places, column.cells, strict=True))

    def numbers(self, name: str | None) -> dict[int, float]:
        """Return a column's numbers by their place in the file."""
        return self._parse(name, float, to_number)

    def steps(self, name: str | None) -> dict[int, int]:
        """Return a column's whole numbers by their place in the file."""
        return self._parse(name, _short_int, to_step)

    def _parse(
        self, name: str | None, quick: Callable[[Any], _Number], convert: Callable[[Any, bool], _Number]
    ) -> dict[int, _Number]:
        if not name or not (column := self[name]):
            return {}
        with suppress(ValueError, TypeError, OverflowError):  # most logs hold nothing but plain numbers
            if bool not in set(map(type, column.cells)):
                return dict(zip(column.places, map(quick, column.cells), strict=True))
        values: list[_Number] = []
        try:
            values.extend(map(convert, column.cells, repeat(self.decimal_comma)))
        except ValueError as error:
            raise UsageError(f"{self.unit} {column.places[len(values)]}, under {name!r}: {error}.") from error
        return dict(zip(column.places, values, strict=True))


def _short_int(cell: Any) -> int:
    if type(cell) is float or abs(step := int(cell)) > LARGEST_STEP:
        raise ValueError
    return step


def limit_rows(rows: int) -> None:
    """Refuse a log that is too long to hold in memory."""
    if rows > MAX_ROWS:
        raise UsageError(f"it has more than {MAX_ROWS:,} rows. Check a part of it, or every tenth row.")
