"""The file beside the incidents that lists every bad row. No limit applies to it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from surefoot._errors import IncidentError
from surefoot._incidents.bad_rows import BadRows, count_rows, row_to_json
from surefoot._incidents.folders import BAD_ROWS, make_ignored
from surefoot._incidents.incident import Incident
from surefoot._records import Row


@dataclass
class _Line:
    #: Version 2 has pairs of an index and the index under a Subset.
    rows: list[Row | tuple[int, int | None]]


_LINE = TypeAdapter(_Line)


def append_rows(path: Path, step: int, rows: Sequence[Row]) -> None:
    if not path.exists():
        make_ignored(path.parent)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"step": step, "rows": list(map(row_to_json, rows))}) + "\n")


def read_listing(directory: Path, incidents: Sequence[Incident]) -> tuple[BadRows, list[IncidentError]]:
    """Return what the files of all ranks list, with the rows of the folder's `incidents`, and the damaged files."""
    listed, errors = BadRows(), []
    for path in sorted(directory.glob(BAD_ROWS.format("*"))):
        try:
            texts = re.split(rb"\r\n?|\n", path.read_bytes())
        except OSError as error:
            errors.append(IncidentError(f"Cannot read {path}: {error.strerror}."))
            continue
        lines = {number: _parse(text) for number, text in enumerate(texts, start=1) if text.strip()}
        for line in filter(None, lines.values()):
            for row in line.rows:
                listed.add(row if isinstance(row, Row) else Row(index=row[0], base_index=row[1]))
        # A live run may not have finished the last line.
        if damaged := [number for number, line in lines.items() if line is None and number < len(texts)]:
            errors.append(IncidentError(f"Cannot read line {damaged[0]} of {path}: it is damaged."))
    # Incidents that were moved away from those files still know their own rows.
    for row in count_rows(incidents):
        listed.add(row, max((row.failures or 0) - listed.failures_of(row), 0))
    return listed, errors


def _parse(text: bytes) -> _Line | None:
    try:
        return _LINE.validate_python(json.loads(text))
    except (ValueError, RecursionError):
        return None
