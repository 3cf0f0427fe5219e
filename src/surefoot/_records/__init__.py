"""The plain records that the other packages pass around."""

from surefoot._records.diagnosis import Diagnosis, Hop, Location
from surefoot._records.readings import Reading
from surefoot._records.summary import TensorSummary

__all__ = ["Diagnosis", "Hop", "Location", "Reading", "TensorSummary"]
