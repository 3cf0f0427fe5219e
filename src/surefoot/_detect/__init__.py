"""Tells spikes and divergences from the noise of a loss curve, one step at a time."""

from surefoot._detect.detector import Detector
from surefoot._detect.event import Event
from surefoot._detect.huge_start import is_huge

__all__ = ["Detector", "Event", "is_huge"]
