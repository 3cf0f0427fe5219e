"""Keeps a run's record on disk up to date while the run goes on.

A change of verdict is written at once. The counts are written by a thread, so that a healthy step costs nothing, a slow
disk holds none up, and the time of the last write tells a killed run from one that is in a long evaluation.
"""

import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from surefoot._failures import failures
from surefoot._incidents.folders import RUN, make_ignored
from surefoot._incidents.run_files import write_run
from surefoot._options import Folder
from surefoot._records.run import WRITE_SECONDS, Outcome, RunRecord

logger = logging.getLogger("surefoot")

_TICK_SECONDS = 1.0


class LiveRecord:
    """Writes what `describe` returns, if anything. It never raises, and without a `directory` it writes nothing."""

    def __init__(self, directory: Folder | None, describe: Callable[[], RunRecord | None]) -> None:
        self._directory = None if directory is None else Path(directory).absolute()
        self._describe, self._process, self._lock = describe, os.getpid(), threading.RLock()
        self._started_at = datetime.now(timezone.utc)
        self._id = f"{self._started_at:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:8]}"
        self._resumes: str | None = None
        self._written: RunRecord | None = None
        self._has_failed = False
        self._seconds, self.due = _TICK_SECONDS, 0.0

    @property
    def latest_id(self) -> str | None:
        """That of the record which a run that goes on from this one replaces."""
        return self._id if self._written else self._resumes

    def resume(self, earlier: str | None) -> None:
        if earlier != self._id:
            self._resumes = earlier

    def record(self, name: str, outcome: Outcome, *, has_ended: bool, **fields: Any) -> RunRecord:
        return RunRecord(
            id=self._id,
            resumes=self._resumes,
            name=name,
            script=script_name(),
            host=socket.gethostname(),
            verdict=outcome if has_ended or outcome == "lost" else "running",
            outcome=outcome,
            has_ended=has_ended,
            started_at=self._started_at,
            written_at=datetime.now(timezone.utc),
            **fields,
        )

    def write(self, *, if_changed: bool = False) -> None:
        """`if_changed` leaves it to the thread, unless the outcome or the checkpoint is new."""
        if self._directory is None or os.getpid() != self._process:
            return
        with self._lock:
            try:
                record = self._describe()
                if record and not (if_changed and self._written and _news(record) == _news(self._written)):
                    self._write(self._directory, record)
            except failures() as error:
                if not self._has_failed:
                    logger.warning("Could not write the run's record in %s: %s", self._directory, error)
                self._has_failed = True

    def _write(self, directory: Path, record: RunRecord) -> None:
        is_first, self._written = self._written is None, record
        self._seconds = min(2 * self._seconds, WRITE_SECONDS)
        self.due = time.monotonic() + self._seconds
        _writer.follow(self, is_running=not record.has_ended)
        if is_first or directory.parent.exists():  # or else it was in a temporary folder
            make_ignored(directory)
            write_run(directory, record)

    def delete(self) -> None:
        """For a record that has turned out to be untrue."""
        if self._directory:
            with suppress(OSError):
                (self._directory / RUN.format(self._id)).unlink()


def script_name() -> str:
    """Return the script without its arguments, which may be secrets."""
    return next(iter(getattr(sys, "argv", ())), "")


def _news(record: RunRecord) -> object:
    return record.outcome, record.last_good_checkpoint, record.has_ended and record.reason


class _Writer:
    """One thread for all the running runs of a process, which ends with the last of them."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._records: set[LiveRecord] = set()
        self._lock, self._is_running = threading.RLock(), False

    def follow(self, record: LiveRecord, *, is_running: bool) -> None:
        with self._lock:
            (self._records.add if is_running else self._records.discard)(record)
            if self._records and not self._is_running:
                with suppress(RuntimeError):  # Python is exiting, or may start no more threads
                    threading.Thread(target=self._run, name="surefoot-run-record", daemon=True).start()
                    self._is_running = True

    def _run(self) -> None:
        while True:
            threading.Event().wait(_TICK_SECONDS)
            with self._lock:
                if not (records := tuple(self._records)):
                    self._is_running = False
                    return
            for record in records:
                if record.due <= time.monotonic():
                    record.write()


_writer = _Writer()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writer.forget)
