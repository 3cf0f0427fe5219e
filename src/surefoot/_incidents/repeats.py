"""Decides what is logged of an incident: all that tells something new, and less and less of its repeats."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from surefoot._incidents.bad_rows import BadRows
from surefoot._incidents.incident import Incident, repeat_key
from surefoot._records import Row
from surefoot._records.rows import row_counts, row_names
from surefoot._records.text import printable

_LOGGED = 10
_MAX_ROWS_NAMED = 20


@dataclass
class _Seen:
    first_step: int
    count: int = 0
    rows: BadRows = field(default_factory=BadRows)
    causes: set[str] = field(default_factory=set)


class Repeats:
    """The faults and loss spikes so far, by their `repeat_key`."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, _Seen] = {}

    def count_of(self, incident: Incident) -> int:
        """Return how many like it there have been, or 0 if it has a root cause that none of them had."""
        seen = self._seen.get(repeat_key(incident))
        return seen.count if seen and (not incident.root_cause or incident.root_cause.kind in seen.causes) else 0

    def note(self, incident: Incident, rows: Sequence[Row]) -> str | None:
        """Count an incident, and return the text to log for it, if any."""
        if (key := repeat_key(incident)) is None:
            return str(incident)
        is_new = self.count_of(incident) == 0
        seen = self._seen.setdefault(key, _Seen(incident.shown_step))
        has_new_row = not all(map(seen.rows.failures_of, rows))
        seen.count += 1
        seen.causes |= {incident.root_cause.kind} if incident.root_cause else set()
        for row in rows:
            seen.rows.add(row)
        # Nearly every step may drop samples, each time new ones.
        is_drop = incident.action == "drop"
        if is_new or (has_new_row and seen.count <= _LOGGED and not is_drop):
            return str(incident)
        if seen.count > _LOGGED and str(seen.count).rstrip("0") not in ("1", "2", "5"):
            return None
        text = f"{incident.message}\n  The same {incident.kind} as at step {seen.first_step}, {seen.count:,} times"
        if is_drop and rows:
            text += f" so far. This time: {row_names(rows, _MAX_ROWS_NAMED)}."
        else:
            text += (
                f" so far: {'dataset ' * bool(seen.rows.counts)}{row_counts(seen.rows)}." if seen.rows else " so far."
            )
        if seen.count == _LOGGED:
            text += " From now on it is logged at 20, 50, 100 times, and so on."
        return printable(text)
