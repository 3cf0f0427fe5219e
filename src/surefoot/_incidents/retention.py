"""Decides which incidents, and which of their files, are worth the room. It touches no file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from surefoot._incidents.incident import Incident
from surefoot._incidents.layout import BATCH, OPTIMIZERS, RECORD, SETUP, WEIGHTS

# In order of need, the share of the remaining room that each file may take. The large ones get half, so
# that they never crowd out the batches of other incidents.
_SHARES = {SETUP: 1.0, BATCH: 1.0, WEIGHTS: 0.5, OPTIMIZERS: 0.5}


@dataclass(eq=False)
class Entry:
    """An incident, its record as written, and the size in bytes of each of its files."""

    incident: Incident
    record: bytes
    sizes: dict[str, int]


def allot(entries: Sequence[Entry], *, max_incidents: int, max_bytes: int) -> dict[Entry, set[str]]:
    """Return the entries to keep, of those given oldest first, with the files that each may keep."""
    room = max_bytes
    kept: dict[Entry, set[str]] = {}
    for entry in _by_worth(entries)[:max_incidents]:
        if entry.sizes[RECORD] <= room:
            kept[entry] = {RECORD}
            room -= entry.sizes[RECORD]
    for entry, files in kept.items():
        for name, share in _SHARES.items():
            usable = name == SETUP or SETUP in files
            if usable and name in entry.sizes and entry.sizes[name] <= room * share:
                files.add(name)
                room -= entry.sizes[name]
    return kept


def _by_worth(entries: Sequence[Entry]) -> list[Entry]:
    """What stopped the run comes first and spikes last. Between, skips take turns with rarer incidents."""
    stops = [e for e in entries if e.incident.action == "stop"]
    skips = [e for e in entries if e.incident.action == "skip"]
    spikes = [e for e in entries if e.incident.action == "record"]
    rarer = [e for e in entries if e.incident.action not in ("stop", "skip", "record")]
    turns = chain.from_iterable(zip_longest(_ends_first(skips), _ends_first(rarer)))
    return [*reversed(stops), *filter(None, turns), *_ends_first(spikes)]


def _ends_first(entries: list[Entry]) -> list[Entry]:
    """The first, the newest, the second, and so on inwards."""
    return [entries[i // 2] if i % 2 == 0 else entries[-1 - i // 2] for i in range(len(entries))]
