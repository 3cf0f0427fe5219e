"""Saves one run's incidents, within bounds."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot._incidents import folders
from surefoot._incidents.incident import Incident
from surefoot._incidents.layout import BATCH, OPTIMIZERS, RECORD, SETUP, WEIGHTS
from surefoot._incidents.privacy import without_batch_values
from surefoot._incidents.retention import Entry, allot
from surefoot._incidents.scene import Scene
from surefoot._incidents.serial import to_json

if TYPE_CHECKING:
    from surefoot._incidents.archive import Archive

logger = logging.getLogger("surefoot")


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
        self._save_batch = save_batch
        self._entries: list[Entry] = []
        self._saved_at = datetime.min.replace(tzinfo=UTC)

    def save(self, incident: Incident, scene: Scene | None = None) -> None:
        """Write the incident and as much of its scene as fits, and set `incident.directory`.

        It never raises: a failure is logged as a warning. Older incidents make room only once this one is
        safely written, and one that is deleted has its `directory` set back to None.
        """
        with _warning_on_failure(f"save the incident of step {incident.step} in {self._directory}"):
            self._add(incident, scene)
        with _warning_on_failure(f"delete old incidents from {self._directory}"):
            self._prune()

    def _add(self, incident: Incident, scene: Scene | None) -> None:
        record = self._record(incident)
        if len(record) > self._max_bytes:
            raise ValueError(f"its record of {len(record):,} bytes is over the limit of {self._max_bytes:,}")
        archives = {} if scene is None else self._pack(incident, scene)
        sizes = {RECORD: len(record)} | {name: archive.nbytes for name, archive in archives.items()}
        entry = Entry(incident, record, sizes)
        files = self._allot([*self._entries, entry]).get(entry)
        if files is None:
            return
        with folders.draft_in(self._directory) as draft:
            (draft / RECORD).write_bytes(record)  # first, so that it gets the last room on a disk
            folders.flush(draft / RECORD)
            for name, archive in archives.items():
                if name in files:
                    with _warning_on_failure(f"write {name} for step {incident.step}"):
                        archive.write(draft / name)
            entry.sizes = {name: (draft / name).stat().st_size for name in files if (draft / name).exists()}
            incident.directory = folders.publish(draft, f"step-{incident.step:06d}{self._suffix}")
        self._entries.append(entry)

    def _record(self, incident: Incident) -> bytes:
        data = to_json(incident if self._save_batch else without_batch_values(incident))
        del data["directory"]  # the folder can be moved
        # Readers sort by this, so it must rise even if the clock is coarse or is set back.
        self._saved_at = max(datetime.now(UTC), self._saved_at + timedelta(microseconds=1))
        return json.dumps({"saved_at": self._saved_at.isoformat(timespec="microseconds"), **data}).encode()

    def _pack(self, incident: Incident, scene: Scene) -> dict[str, Archive]:
        from surefoot._incidents import capture
        from surefoot._incidents.archive import Archive

        parts = {SETUP: capture.setup, BATCH: capture.batch, WEIGHTS: capture.weights}
        if not self._save_batch:
            del parts[BATCH]
        # Optimizer state is often twice the size of the weights, and cannot cause a fault before the update.
        if incident.diagnosis is None or incident.diagnosis.phase not in ("input", "forward", "backward"):
            parts[OPTIMIZERS] = capture.optimizers
        archives = {}
        for name, read in parts.items():
            with _warning_on_failure(f"prepare {name} for step {incident.step}"):
                if (tree := read(scene)) is not None:
                    archives[name] = Archive(tree)
        return archives

    def _allot(self, entries: list[Entry]) -> dict[Entry, set[str]]:
        return allot(entries, max_incidents=self._max_incidents, max_bytes=self._max_bytes)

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


def _own_folder(entry: Entry) -> Path | None:
    """Return the entry's folder, unless it was removed: another run may have taken the name since."""
    folder = entry.incident.directory
    intact = folder and (folder / RECORD).is_file() and (folder / RECORD).read_bytes() == entry.record
    return folder if intact else None


@contextmanager
def _warning_on_failure(task: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("Could not %s: %s", task, error)
