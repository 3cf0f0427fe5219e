"""Saves one run's incidents, within bounds."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot._failures import failures
from surefoot._incidents import folders, rows_file
from surefoot._incidents.folders import BAD_ROWS, BATCH, OPTIMIZERS, RECORD, SETUP, WEIGHTS
from surefoot._incidents.incident import Incident, StepCapture, repeat_key, to_json
from surefoot._incidents.redaction import without_batch_values, without_contents
from surefoot._records import Row

if TYPE_CHECKING:
    from torch import nn

    from surefoot._incidents.archive import Archive
    from surefoot._incidents.replay import SavedWeights

logger = logging.getLogger("surefoot")

# In order of need, the share of the remaining room that each file may take. The large ones get half, so
# that they never crowd out the batches of other incidents.
_SHARES = {SETUP: 1.0, BATCH: 1.0, WEIGHTS: 0.5, OPTIMIZERS: 0.5}


@dataclass(eq=False)
class _Entry:
    """An incident, its record as written, and the size in bytes of each of its files."""

    incident: Incident
    record: bytes
    sizes: dict[str, int]
    #: Tells whether another step had the same weights.
    checksum: int | None = None


class IncidentStore:
    """Writes a folder for each incident under `directory`, which is made at the first save.

    `max_incidents` and `max_bytes` bound what this store has written; it deletes nothing else.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        max_incidents: int = 50,
        max_bytes: int = 2 * 2**30,
        save_batch: bool = True,
        rank: int = 0,
    ) -> None:
        self._directory = Path(directory).absolute()  # the run may change its working folder
        self._max_incidents, self._max_bytes = max_incidents, max_bytes
        self._suffix = f"-rank{rank}" if rank else ""
        self._rows_file = self._directory / BAD_ROWS.format(self._suffix)
        self._save_batch = save_batch
        self._frozen: dict[int, int] = {}
        self._entries: list[_Entry] = []
        self._saved_at = datetime.min.replace(tzinfo=timezone.utc)

    def save(self, incident: Incident, capture: StepCapture | None = None) -> None:
        """Write the incident and as much of its capture as fits, and set `incident.directory`.

        A repeat of an incident whose weights are on disk refers to those. It never raises: a failure is logged as a
        warning. Older incidents make room only once this one is safely written, and one that is deleted has its
        `directory` set back to None.
        """
        with _warning_on_failure(f"save the incident of step {incident.shown_step} in {self._directory}"):
            self._add(incident, capture)
        with _warning_on_failure(f"delete old incidents from {self._directory}"):
            self._prune()

    def note_frozen(self, model: nn.Module) -> None:
        """Take checksums of the frozen weights, which are left out for as long as they match. It never raises."""
        from surefoot._incidents import replay  # imports torch

        with _warning_on_failure("read the frozen weights"):
            self._frozen = replay.frozen_checksums(model) | self._frozen

    def note_rows(self, step: int, rows: Sequence[Row]) -> None:
        """Append the rows that spoiled a step to a file that the limits do not touch. It never raises."""
        with _warning_on_failure(f"note the bad rows of step {step} in {self._directory}"):
            rows_file.append_rows(self._rows_file, step, rows if self._save_batch else [*map(without_contents, rows)])

    def _add(self, incident: Incident, capture: StepCapture | None) -> None:
        record = self._record(incident)
        if len(record) > self._max_bytes:
            raise ValueError(f"its record of {len(record):,} bytes is over the limit of {self._max_bytes:,}")
        archives, checksum = ({}, None) if capture is None else self._pack(incident, capture)
        sizes = {RECORD: len(record)} | {name: archive.nbytes for name, archive in archives.items()}
        entry = _Entry(incident, record, sizes, checksum)
        files = self._allot([*self._entries, entry]).get(entry)
        if files is None:
            return
        with folders.draft_in(self._directory) as draft:
            (draft / RECORD).write_bytes(record)  # first, so that it gets the last room on a disk
            folders.flush(draft / RECORD)
            for name, archive in archives.items():
                if name in files:
                    with _warning_on_failure(f"write {name} for step {incident.shown_step}"):
                        archive.write(draft / name)
            entry.sizes = {name: (draft / name).stat().st_size for name in files if (draft / name).exists()}
            incident.directory = folders.publish(draft, f"step-{incident.shown_step:06d}{self._suffix}")
        self._entries.append(entry)

    def _record(self, incident: Incident) -> bytes:
        data = to_json(incident if self._save_batch else without_batch_values(incident))
        del data["directory"]  # the folder can be moved
        # Readers sort by this, so it must rise even if the clock is coarse or is set back.
        self._saved_at = max(datetime.now(timezone.utc), self._saved_at + timedelta(microseconds=1))
        return json.dumps({"saved_at": self._saved_at.isoformat(timespec="microseconds"), **data}).encode()

    def _pack(self, incident: Incident, capture: StepCapture) -> tuple[dict[str, Archive], int | None]:
        """Return the files for a replay, and the checksum of the weights."""
        from surefoot._incidents import replay  # imports torch
        from surefoot._incidents.archive import Archive

        left_out: dict[str, int] = {}
        checksum, earlier = None, self._saved_weights(incident)
        with _warning_on_failure(f"check the weights for step {incident.shown_step}"):
            left_out = replay.unchanged_frozen(capture.model, self._frozen)
            checksum = replay.weights_checksum(capture.model, left_out)
        parts: dict[str, Callable[[], Any]] = {
            SETUP: lambda: replay.setup_tree(capture.model, capture.rng_state, left_out, checksum, earlier),
            BATCH: lambda: capture.batch if self._save_batch else None,
        }
        if earlier is None:
            parts[WEIGHTS] = lambda: replay.weights_tree(capture.model, left_out)
            # Optimizer state is often twice the size of the weights, and cannot cause a fault before the update.
            if incident.diagnosis is None or incident.diagnosis.phase not in ("input", "forward", "backward"):
                parts[OPTIMIZERS] = lambda: replay.optimizers_tree(capture.model, capture.optimizers)
        archives = {}
        for name, read in parts.items():
            with _warning_on_failure(f"prepare {name} for step {incident.shown_step}"):
                if (tree := read()) is not None:
                    archives[name] = Archive(tree)
        return archives, checksum

    def _saved_weights(self, incident: Incident) -> SavedWeights | None:
        """Return where an earlier incident that this one repeats has its weights."""
        from surefoot._incidents.replay import SavedWeights  # imports torch

        key = incident.diagnosis and repeat_key(incident)  # without one, it is not known to be the same fault
        for entry in self._entries if key is not None else ():
            if WEIGHTS in entry.sizes and repeat_key(entry.incident) == key and (folder := _own_folder(entry)):
                return SavedWeights(folder.name, entry.incident.step, entry.checksum)
        return None

    def _allot(self, entries: Sequence[_Entry]) -> dict[_Entry, set[str]]:
        """Return the entries to keep, of those given oldest first, with the files that each may keep."""
        room = self._max_bytes
        kept: dict[_Entry, set[str]] = {}
        for entry in _by_worth(entries)[: self._max_incidents]:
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

    def _prune(self) -> None:
        folder_of = {entry: folder for entry in self._entries if (folder := _own_folder(entry))}
        kept = self._allot(list(folder_of))
        for entry, folder in folder_of.items():
            if entry in kept:
                for name in entry.sizes.keys() - kept[entry]:
                    (folder / name).unlink(missing_ok=True)
                    del entry.sizes[name]
            else:
                folders.delete(folder)
                entry.incident.directory = None
        self._entries = [entry for entry in folder_of if entry in kept]


def _by_worth(entries: Sequence[_Entry]) -> list[_Entry]:
    """What stopped the run comes first and spikes last. Between, skips, drops and rarer incidents take turns."""
    stops = [e for e in entries if e.incident.action == "stop"]
    skips = [e for e in entries if e.incident.action == "skip"]
    drops = [e for e in entries if e.incident.action == "drop"]
    spikes = [e for e in entries if e.incident.action == "record"]
    rarer = [e for e in entries if e.incident.action not in ("stop", "skip", "drop", "record")]
    turns = chain.from_iterable(zip_longest(_ends_first(skips), _ends_first(rarer), _ends_first(drops)))
    return [*reversed(stops), *filter(None, turns), *_ends_first(spikes)]


def _ends_first(entries: list[_Entry]) -> list[_Entry]:
    """The first, the newest, the second, and so on inwards. But the first of each fault leads: it has the weights."""
    firsts = set({repeat_key(entry.incident) or entry: entry for entry in reversed(entries)}.values())
    ordered = [entries[i // 2] if i % 2 == 0 else entries[-1 - i // 2] for i in range(len(entries))]
    return sorted(ordered, key=lambda entry: entry not in firsts)


def _own_folder(entry: _Entry) -> Path | None:
    """Return the entry's folder, unless it was removed: another run may have taken the name since."""
    folder = entry.incident.directory
    intact = folder and (folder / RECORD).is_file() and (folder / RECORD).read_bytes() == entry.record
    return folder if intact else None


@contextmanager
def _warning_on_failure(task: str) -> Iterator[None]:
    try:
        yield
    except failures() as error:
        logger.warning("Could not %s: %s", task, error)
