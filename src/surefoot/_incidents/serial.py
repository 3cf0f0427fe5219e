"""An incident as versioned, strict JSON."""

import json
from typing import Any

from pydantic import TypeAdapter, ValidationError

from surefoot._errors import IncidentError
from surefoot._incidents.incident import Incident

VERSION = 1

_SCHEMA = TypeAdapter(Incident)


def to_json(incident: Incident) -> dict[str, Any]:
    """Return the incident as plain values. Non-finite numbers become "NaN", "Infinity" and "-Infinity"."""
    fields = json.dumps(_SCHEMA.dump_python(incident), default=str)
    return {"version": VERSION, **json.loads(fields, parse_constant=str)}


def from_json(data: dict[str, Any]) -> Incident:
    """The inverse of `to_json`. Raises `IncidentError` for another version or a field of the wrong type."""
    if not isinstance(data, dict) or "version" not in data:
        raise IncidentError("it has no format version, so it is not an incident")
    if data["version"] != VERSION:
        raise IncidentError(
            f"it has format version {data['version']!r:.20}, and this surefoot reads version {VERSION}. "
            "Open it with the release that wrote it, or a newer one"
        )
    try:
        return _SCHEMA.validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise IncidentError(f"{'.'.join(map(str, first['loc']))} is not valid: {first['msg']}") from error
