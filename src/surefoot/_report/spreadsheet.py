"""The bad rows as CSV, in which no text can act as a formula or start a new row."""

import csv
import io
import unicodedata
from collections.abc import Iterable

from surefoot._records import Row
from surefoot._records.text import printable

_HEADINGS = ("dataset", "index", "id", "failures", "contents", "base_index", "batch", "sample")


def rows_as_csv(rows: Iterable[Row]) -> str:
    """Return a heading and a line for each row. A stream's item has its position as its index."""
    text = io.StringIO()
    text.write(",".join(_HEADINGS) + "\n")
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in rows:
        index = row.stream_position if row.index is None else row.index
        where = (row.base_index, row.batch_number, row.batch_position)
        cells = (row.dataset, index, row.id, row.failures, row.preview, *where)
        writer.writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return text.getvalue()


def _as_text(cell: str) -> str:
    """Spell out control characters, and put an apostrophe before what a spreadsheet would compute."""
    cell = printable(cell).replace("\n", r"\n").replace("\t", r"\t")
    is_formula = unicodedata.normalize("NFKC", cell).lstrip().startswith(("=", "+", "-", "@"))  # full-width ones too
    return f"'{cell}" if is_formula else cell
