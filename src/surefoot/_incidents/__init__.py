"""Incidents: the record, its folder on disk, and replaying it. `archive`, `replay` and `log` import torch."""

from surefoot._incidents.incident import Incident, StepCapture, from_json, repeat_key, to_json
from surefoot._incidents.loading import BadRows, load_bad_rows, load_incidents, load_readable, raise_together
from surefoot._incidents.redaction import without_batch_values
from surefoot._incidents.store import IncidentStore

__all__ = [
    "BadRows",
    "Incident",
    "IncidentStore",
    "StepCapture",
    "from_json",
    "load_bad_rows",
    "load_incidents",
    "load_readable",
    "raise_together",
    "repeat_key",
    "to_json",
    "without_batch_values",
]
