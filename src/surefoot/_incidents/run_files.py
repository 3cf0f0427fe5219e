"""The file that holds a run's record, which lies beside the incidents."""

import json
import os
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from pydantic import TypeAdapter

from surefoot._errors import IncidentError
from surefoot._incidents.folders import PARTIAL, RUN
from surefoot._incidents.versioned import read_json, validated
from surefoot._records import RunRecord

VERSION = 1
_MAX_BYTES = 2**20
_SCHEMA = TypeAdapter(RunRecord)


def run_to_json(record: RunRecord) -> dict[str, object]:
    fields = asdict(record).items()
    return {"version": VERSION} | {k: v.isoformat() if isinstance(v, datetime) else v for k, v in fields}


def write_run(directory: Path, record: RunRecord) -> None:
    """Replace the run's file in one step, so that a reader or a kill never meets half of one."""
    name = RUN.format(record.id)
    draft = directory / f"{PARTIAL}{name}"
    try:
        draft.write_text(json.dumps(run_to_json(record), indent=2) + "\n", encoding="ascii")
        os.replace(draft, directory / name)
    finally:
        draft.unlink(missing_ok=True)


def read_runs(directory: Path) -> tuple[list[RunRecord], list[IncidentError]]:
    """Return the runs, oldest first, without those that another has resumed, and an error for each damaged file."""
    runs, errors = [], []
    for path in sorted(directory.glob(RUN.format("[0-9]" * 8 + "-" + "[0-9]" * 6 + "-*"))):
        try:
            runs.append(validated(read_json(path, _MAX_BYTES), _SCHEMA, VERSION, "a run record"))
        except (OSError, ValueError, RecursionError) as error:
            errors.append(IncidentError(f"Cannot open {path}: {error}."))
    resumed = {run.resumes for run in runs}
    return sorted((run for run in runs if run.id not in resumed), key=lambda run: run.started_at.timestamp()), errors
