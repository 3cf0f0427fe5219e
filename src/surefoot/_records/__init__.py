"""The plain records that the other packages pass around."""

from surefoot._records.diagnosis import Diagnosis, Hop, Location, TensorSummary
from surefoot._records.hint import Hint
from surefoot._records.history import LayerHistory, StepMetrics
from surefoot._records.root_cause import Rollback, RootCause
from surefoot._records.rows import Row
from surefoot._records.run import Checkpoint, RunRecord
from surefoot._records.totals import Totals
from surefoot._records.verdicts import Status, Verdict, Verdicts

__all__ = [
    "Checkpoint",
    "Diagnosis",
    "Hint",
    "Hop",
    "LayerHistory",
    "Location",
    "Rollback",
    "RootCause",
    "Row",
    "RunRecord",
    "Status",
    "StepMetrics",
    "TensorSummary",
    "Totals",
    "Verdict",
    "Verdicts",
]
