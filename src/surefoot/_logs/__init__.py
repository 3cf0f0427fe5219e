"""Reads the loss curve out of a training log, whichever tool wrote it."""

from surefoot._logs.curve import Curve
from surefoot._logs.files import read_curve

__all__ = ["Curve", "read_curve"]
