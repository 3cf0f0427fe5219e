"""Everything that judges a run: monitors, silent failures and root causes. `table.py` lists them all."""

from surefoot._checks.check import When
from surefoot._checks.runner import Checks

__all__ = ["Checks", "When"]
