"""Incidents: the record, its folder on disk, and replaying it. `archive`, `replay` and `log` import torch."""

from surefoot._incidents.bad_rows import BadRows, count_rows, row_to_json
from surefoot._incidents.incident import Incident, StepCapture, from_json, repeat_key, to_json
from surefoot._incidents.loading import load_incidents, load_readable, raise_together
from surefoot._incidents.redaction import without_batch_values
from surefoot._incidents.rows_file import read_listing
from surefoot._incidents.run_files import read_runs, run_to_json
from surefoot._incidents.store import IncidentStore

__all__ = [
    "BadRows",
    "Incident",
    "IncidentStore",
    "StepCapture",
    "count_rows",
    "from_json",
    "load_incidents",
    "load_readable",
    "raise_together",
    "read_listing",
    "read_runs",
    "repeat_key",
    "row_to_json",
    "run_to_json",
    "to_json",
    "without_batch_values",
]
