"""Reading incidents back from their folders."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from surefoot._errors import IncidentError
from surefoot._incidents.folders import BATCH, OPTIMIZERS, PARTIAL, RECORD, SETUP, WEIGHTS
from surefoot._incidents.incident import Incident, from_json
from surefoot._incidents.versioned import read_json

logger = logging.getLogger("surefoot")

_MAX_RECORD_BYTES = 64 * 2**20
_FOLDER_NAME = re.compile(r"step-\d{6,}(-rank\d+)?(-\d+)?")


def load_incidents(directory: str | os.PathLike[str]) -> list[Incident]:
    """Return the incidents in a folder, oldest first. It may also be the folder of one incident.

    A `Guard` without incidents makes no folder, so a missing one gives an empty list and a logged warning.
    A damaged record or an unknown format version raises `IncidentError`. Tensors are read only by `replay`.
    """
    if not os.path.exists(directory):
        logger.warning("No incidents were loaded: the folder %r does not exist.", os.fspath(directory))
        return []
    saved, errors = load_readable(Path(directory))
    raise_together(errors)
    return [incident for _, incident in saved]


def load_readable(directory: Path) -> tuple[list[tuple[str, Incident]], list[IncidentError]]:
    """Return the incidents that open with their times of saving, oldest first, and an error for each other."""
    found, errors = [], []
    for folder in _folders(directory):
        try:
            found.append(_read(folder))
        except FileNotFoundError:
            if folder.exists():  # or else a live run has just deleted it to make room
                errors.append(IncidentError(f"Cannot open {folder}: its {RECORD} is missing."))
        except (OSError, ValueError, RecursionError) as error:
            errors.append(IncidentError(f"Cannot open {folder / RECORD}: {error}."))
    return sorted(found, key=lambda pair: pair[0]), errors


def raise_together(errors: Sequence[IncidentError]) -> None:
    """Raise the errors, if there are any, as one that names every damaged file."""
    if errors:
        raise IncidentError("\n".join(map(str, errors)))


def _folders(directory: Path) -> list[Path]:
    try:
        if _is_incident(directory):
            return [directory]
        entries = sorted(directory.iterdir())
    except OSError as error:
        raise IncidentError(f"Cannot read the folder {directory}: {error.strerror}.") from error
    return [e for e in entries if not e.name.startswith(PARTIAL) and _is_incident(e)]


def _is_incident(folder: Path) -> bool:
    """Return whether a folder holds an incident, or what is left of one."""
    if os.path.lexists(folder / RECORD) or os.path.lexists(folder / SETUP):
        return True
    if not (_FOLDER_NAME.fullmatch(folder.name) and os.path.isdir(folder)):
        return False
    try:
        return set(os.listdir(folder)) <= {BATCH, WEIGHTS, OPTIMIZERS}  # a checkpoint may have such a name too
    except OSError:
        return True


def _read(folder: Path) -> tuple[str, Incident]:
    """Return the time of saving, as text that sorts, and the incident."""
    data = read_json(folder / RECORD, _MAX_RECORD_BYTES)
    incident = from_json(data)
    incident.directory = folder.absolute()
    return str(data.get("saved_at")), incident
