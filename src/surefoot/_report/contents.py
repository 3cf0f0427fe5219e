"""What there is to show of a folder: its incidents with their repeats grouped, and its bad rows."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from surefoot._errors import IncidentError
from surefoot._incidents import BadRows, Incident, load_readable, read_listing, repeat_key
from surefoot._records import Totals


class Contents(NamedTuple):
    """`errors` are those of the files that could not be opened."""

    incidents: Sequence[Incident]
    bad_rows: BadRows = BadRows()
    errors: Sequence[IncidentError] = ()
    #: The totals of each run that had bad rows.
    runs: Sequence[Totals] = ()

    @property
    def groups(self) -> list[list[Incident]]:
        """Each incident, followed by its repeats. A repeat with a new root cause starts a group of its own."""
        groups: list[list[Incident]] = []
        latest: dict[Hashable, list[Incident]] = {}
        for incident in self.incidents:
            key = repeat_key(incident)
            if key is not None and key in latest and _cause(incident) in (None, _cause(latest[key][0])):
                latest[key].append(incident)
            else:
                latest[key] = [incident]
                groups.append(latest[key])
        return groups

    @property
    def main(self) -> Incident | None:
        """The incident whose root cause matters most: what stopped the run, or the latest divergence or fault."""
        explained = [incident for incident in reversed(self.incidents) if incident.root_cause]
        return max(
            explained, key=lambda i: (i.action == "stop", i.kind == "divergence", i.kind == "fault"), default=None
        )


def read_folder(directory: Path) -> Contents:
    """Return what opens. Raises `IncidentError` if the folder itself does not."""
    incidents, errors = load_readable(directory)
    listing = read_listing(directory, incidents)
    return Contents(incidents, listing.rows, errors + listing.errors, listing.totals)


def _cause(incident: Incident) -> str | None:
    return incident.root_cause.kind if incident.root_cause else None
