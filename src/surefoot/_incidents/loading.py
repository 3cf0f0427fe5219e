"""Reading incidents back from their folders."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from surefoot._errors import IncidentError
from surefoot._incidents.folders import BAD_ROWS, BATCH, OPTIMIZERS, PARTIAL, RECORD, SETUP, WEIGHTS
from surefoot._incidents.incident import Incident, from_json

logger = logging.getLogger("surefoot")

_MAX_RECORD_BYTES = 64 * 2**20
_FOLDER_NAME = re.compile(r"step-\d{6,}(-rank\d+)?(-\d+)?")
_ROWS = TypeAdapter(list[tuple[int, int | None]])


class BadRows(NamedTuple):
    """How many steps each dataset row has spoiled, and for a Subset the index underneath."""

    counts: Counter[int]
    base_indices: dict[int, int]


def load_incidents(directory: str | os.PathLike[str]) -> list[Incident]:
    """Return the incidents in a folder, oldest first. It may also be the folder of one incident.

    A run without incidents makes no folder, so a missing one gives an empty list and a logged warning.
    A damaged record or an unknown format version raises `IncidentError`. Tensors are read only by `replay`.
    """
    if not os.path.exists(directory):
        logger.warning("No incidents were loaded: the folder %r does not exist.", os.fspath(directory))
        return []
    incidents, errors = load_readable(Path(directory))
    raise_together(errors)
    return incidents


def load_readable(directory: Path) -> tuple[list[Incident], list[IncidentError]]:
    """Return the incidents that open, oldest first, and an error for each of the others."""
    found, errors = [], []
    for folder in _folders(directory):
        try:
            found.append(_read(folder))
        except FileNotFoundError:
            if folder.exists():  # or else a live run has just deleted it to make room
                errors.append(IncidentError(f"Cannot open {folder}: its {RECORD} is missing."))
        except (OSError, ValueError, RecursionError) as error:
            errors.append(IncidentError(f"Cannot open {folder / RECORD}: {error}."))
    return [incident for _, incident in sorted(found, key=lambda pair: pair[0])], errors


def load_bad_rows(directory: Path, incidents: Sequence[Incident]) -> tuple[BadRows, list[IncidentError]]:
    """Return the bad rows of a folder and its `incidents`, and an error for each file that is damaged."""
    listed: list[tuple[int, int | None]] = []
    errors = []
    for path in sorted(directory.glob(BAD_ROWS.format("*"))):
        try:
            lines = path.read_bytes().split(b"\n")[:-1]  # a live run may not have finished the last line
        except OSError as error:
            errors.append(IncidentError(f"Cannot read {path}: {error.strerror}."))
            continue
        parsed = list(map(_parse_rows, lines))
        listed += [row for rows in parsed for row in rows or ()]
        if None in parsed:
            errors.append(IncidentError(f"Cannot read line {parsed.index(None) + 1} of {path}: it is damaged."))
    # Incidents that were moved away from that file still know their own rows.
    diagnoses = [incident.diagnosis for incident in incidents if incident.diagnosis and incident.kind != "warning"]
    counts = Counter(index for index, _ in listed) | Counter(i for d in diagnoses for i in d.dataset_indices or ())
    pairs = [*listed, *((row.index, row.base_index) for diagnosis in diagnoses for row in diagnosis.rows)]
    return BadRows(counts, {i: base for i, base in pairs if i is not None and base is not None}), errors


def _parse_rows(line: bytes) -> list[tuple[int, int | None]] | None:
    try:
        return _ROWS.validate_python(json.loads(line)["rows"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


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
    path = folder / RECORD
    if path.stat().st_size > _MAX_RECORD_BYTES:
        raise IncidentError(f"it is larger than the limit of {_MAX_RECORD_BYTES // 2**20} MiB")
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise IncidentError(f"it is truncated or is not JSON ({error})") from error
    incident = from_json(data)
    incident.directory = folder.absolute()
    return str(data.get("saved_at")), incident
