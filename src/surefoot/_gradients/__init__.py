"""Compares the gradients of a whole model with finite differences."""

from surefoot._gradients.check import check_gradients
from surefoot._gradients.phases import PhaseChecks
from surefoot._gradients.report import GradientReport

__all__ = ["GradientReport", "PhaseChecks", "check_gradients"]
