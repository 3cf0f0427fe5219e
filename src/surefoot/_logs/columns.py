"""The sparse columns that every format is read into."""

from array import array
from collections.abc import Mapping
from typing import Any

from surefoot._errors import UsageError
from surefoot._logs.names import Choice, is_wanted
from surefoot._logs.numbers import BLANKS

MAX_COLUMNS = 50_000
MAX_ROWS = 5_000_000


class Column:
    """The cells that are filled, each with the line or entry that it stands in."""

    def __init__(self) -> None:
        self.places = array("q")
        self.cells: list[Any] = []

    def add(self, place: int, cell: Any) -> None:
        self.places.append(place)
        self.cells.append(cell)


class Columns(dict[str, Column | None]):
    """Every column by name, made on first use; None for those that are not worth keeping.

    `unit` is the format's word for a place, and `notes` collects what the user should know of the reading.
    """

    def __init__(self, asked: Choice, unit: str) -> None:
        super().__init__()
        self.asked, self.unit = asked, unit
        self.decimal_comma = False
        self.notes: list[str] = []

    def __missing__(self, name: str) -> Column | None:
        if len(self) >= MAX_COLUMNS:
            raise UsageError(f"it has more than {MAX_COLUMNS:,} columns.")
        self[name] = column = Column() if is_wanted(name, self.asked) else None
        return column

    def add_record(self, place: int, record: Mapping[str, Any], prefix: str = "") -> None:
        """Add one row of named cells. Nested names are joined by slashes, as in `train/loss`."""
        for name, cell in record.items():
            if type(cell) is dict:
                self.add_record(place, cell, f"{prefix}{name}/")
            elif (column := self[prefix + name]) and not _is_blank(cell):
                column.add(place, cell)


def _is_blank(cell: Any) -> bool:
    return cell is None or (type(cell) is str and cell in BLANKS)


def limit_rows(rows: int) -> None:
    """Refuse a log that is too long to hold in memory."""
    if rows > MAX_ROWS:
        raise UsageError(f"it has more than {MAX_ROWS:,} rows. Check a part of it, or every tenth row.")
