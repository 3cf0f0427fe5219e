"""Reads JSON that has a format version, with errors that finish the sentence "Cannot open FILE: ..."."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from surefoot._errors import IncidentError

T = TypeVar("T")


def read_json(path: Path, max_bytes: int) -> Any:
    if path.stat().st_size > max_bytes:
        raise IncidentError(f"it is larger than the limit of {max_bytes // 2**20} MiB")
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise IncidentError(f"it is truncated or is not JSON ({error})") from error


def validated(data: Any, schema: TypeAdapter[T], latest: int, what: str) -> T:
    """Raises `IncidentError` for an unknown version or a field of the wrong type."""
    if not isinstance(data, dict) or "version" not in data:
        raise IncidentError(f"it has no format version, so it is not {what}")
    if data["version"] not in range(1, latest + 1):
        raise IncidentError(
            f"it has format version {data['version']!r:.20}, and this surefoot reads {'1 to ' * (latest > 1)}{latest}. "
            "Open it with the release that wrote it, or a newer one"
        )
    try:
        return schema.validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise IncidentError(f"{'.'.join(map(str, first['loc']))} is not valid: {first['msg']}") from error
