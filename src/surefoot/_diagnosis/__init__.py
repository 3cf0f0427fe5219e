"""Explains a fault: the operation and line that made the bad value, the samples behind it, and the cure.

A `Trace` follows bad values through one pass. `diagnose` runs such passes in a sandbox, as experiments.
"""

from surefoot._diagnosis.experiments import NOT_REPRODUCED, diagnose
from surefoot._diagnosis.trace import Trace

__all__ = ["NOT_REPRODUCED", "Trace", "diagnose"]
