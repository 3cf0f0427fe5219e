"""The files of an incident's folder, which is made and deleted so that a reader finds it whole or not at all."""

import itertools
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

#: The only file that is always there.
RECORD = "incident.json"
SETUP = "setup.safetensors"
BATCH = "batch.safetensors"
WEIGHTS = "weights.safetensors"
OPTIMIZERS = "optimizers.safetensors"

#: Starts the name of a folder that is being written or deleted, which readers pass over.
PARTIAL = ".partial-"
#: Lies beside the folders, and lists the bad rows. Ranks above 0 add a suffix.
BAD_ROWS = "bad-rows{}.jsonl"
#: Lies there too, one for each run.
RUN = "run-{}.json"
_GITIGNORE = ".gitignore"
_OWN_NAMES = re.compile(r"step-\d+.*|bad-rows.*\.jsonl|run-\d+-.*\.json|\..*")


def make_ignored(directory: Path) -> bool:
    """Make a folder that git ignores, since incidents hold data. Return False if it has the user's files too."""
    directory.mkdir(parents=True, exist_ok=True)
    names = os.listdir(directory)
    if _GITIGNORE in names and (rules := (directory / _GITIGNORE).read_bytes().strip()):
        return rules == b"*"
    if is_own := ".git" not in names and all(map(_OWN_NAMES.fullmatch, names)):
        (directory / _GITIGNORE).write_bytes(b"*\n")
    return is_own


@contextmanager
def draft_in(directory: Path) -> Iterator[Path]:
    """Yield a new hidden folder, and delete it afterwards unless it was published."""
    draft, is_ignored = _hidden_name(directory), make_ignored(directory)
    draft.mkdir()
    try:
        if not is_ignored:
            make_ignored(draft)
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def flush(path: Path) -> None:
    """Wait until a file is on the disk. Network file systems may report a full disk only now."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def publish(draft: Path, name: str) -> Path:
    """Rename the draft to the first of `name`, `name-2` and so on that is free, and return its new path."""
    attempts = itertools.count(2)
    folder = draft.with_name(name)
    while True:
        try:
            if not os.path.lexists(folder):
                return draft.rename(folder)
        except OSError:  # renaming fails on a folder that holds files, so only one of two racing writers wins
            if not os.path.lexists(folder):
                raise
        folder = draft.with_name(f"{name}-{next(attempts)}")


def delete(folder: Path) -> None:
    """Hide a folder, then delete it."""
    shutil.rmtree(folder.rename(_hidden_name(folder.parent)))


def _hidden_name(directory: Path) -> Path:
    return directory / f"{PARTIAL}{uuid.uuid4().hex}"
