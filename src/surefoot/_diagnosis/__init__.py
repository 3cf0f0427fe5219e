"""Explains a fault: the operation and line that made the bad value, the samples behind it, and the fix.

`trace` follows non-finite values through one pass. `diagnose` has the replayer run such passes, on parts of the batch.
"""

from surefoot._diagnosis.diagnose import (
    BE_DETERMINISTIC,
    NOT_REPEATABLE,
    diagnose,
    diagnose_recorded,
    diagnose_step,
    find_samples,
    half_of,
    layout_of,
    not_repeatable,
)
from surefoot._diagnosis.hints import CORRECT_THE_DATA
from surefoot._diagnosis.inputs import nan_in_inputs
from surefoot._diagnosis.invalid_arguments import rejects_a_value
from surefoot._diagnosis.state_reset import StateReset
from surefoot._diagnosis.suspects import suspects_of
from surefoot._diagnosis.update import update_stays_finite

__all__ = [
    "BE_DETERMINISTIC",
    "CORRECT_THE_DATA",
    "NOT_REPEATABLE",
    "StateReset",
    "diagnose",
    "diagnose_recorded",
    "diagnose_step",
    "find_samples",
    "half_of",
    "layout_of",
    "nan_in_inputs",
    "not_repeatable",
    "rejects_a_value",
    "suspects_of",
    "update_stays_finite",
]
