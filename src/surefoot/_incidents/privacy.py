"""Takes out of an incident whatever could quote its batch."""

from dataclasses import replace

from surefoot._incidents.incident import Incident
from surefoot._records import Diagnosis

# Listed by name, so that a field added to Diagnosis is private until someone decides that it is not.
_PLACES = ("phase", "op", "module", "filename", "lineno", "function", "source", "context", "library")
_FINDINGS = ("path", "tensor", "samples", "harm", "cause", "reproduced", "spread")


def without_batch_values(incident: Incident) -> Incident:
    """Return a copy with no hint, which quotes operands, and no range for any tensor."""
    if (diagnosis := incident.diagnosis) is None:
        return incident
    tensors = tuple(
        replace(summary, minimum=None, maximum=None, error=summary.error and "reason withheld")
        for summary in diagnosis.tensors
    )
    public = {name: getattr(diagnosis, name) for name in (*_PLACES, *_FINDINGS)}
    return replace(incident, diagnosis=Diagnosis(**public, tensors=tensors))
