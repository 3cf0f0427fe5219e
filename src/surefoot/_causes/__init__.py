"""Names the root cause of a fault, a loss spike, a divergence or a silent failure, and tests it by experiment."""

from surefoot._causes.investigator import Investigator

__all__ = ["Investigator"]
