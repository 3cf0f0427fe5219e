"""Copies of an incident for places that are shared more widely than the data is."""

from dataclasses import replace

from surefoot._incidents.incident import Incident
from surefoot._records import Diagnosis, Row

# Listed by name, so that a field added to Diagnosis is private until someone decides that it is not.
_PLACES = ("phase", "op", "module", "filename", "lineno", "function", "source", "context", "library")
_FINDINGS = ("path", "tensor", "samples", "harm", "cause", "reproduced", "spread")
_POSITIONS = ("batch_size", "dataset_indices", "batch_number", "batch_indices", "rows")


def without_contents(row: Row) -> Row:
    """Return only where the row is."""
    return replace(row, id=None, preview=None)


def without_previews(incident: Incident) -> Incident:
    """Return a copy with no row's text, id or file name."""
    if (diagnosis := incident.diagnosis) is None:
        return incident
    rows = tuple(map(without_contents, diagnosis.rows))
    return replace(incident, diagnosis=replace(diagnosis, rows=rows))


def without_batch_values(incident: Incident) -> Incident:
    """Return a copy with no preview, no hint, which quotes operands, and no range for any tensor."""
    incident = without_previews(incident)
    if (cause := incident.root_cause) and cause.kind == "bad_data":  # its evidence may quote an outlier
        incident = replace(incident, root_cause=replace(cause, evidence="The data is bad. Its values are left out."))
    if (diagnosis := incident.diagnosis) is None:
        return incident
    tensors = tuple(
        replace(summary, minimum=None, maximum=None, error=summary.error and "reason withheld")
        for summary in diagnosis.tensors
    )
    public = {name: getattr(diagnosis, name) for name in (*_PLACES, *_FINDINGS, *_POSITIONS)}
    return replace(incident, diagnosis=Diagnosis(**public, tensors=tensors))
