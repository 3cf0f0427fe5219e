"""Runs a step again and leaves no trace. Nothing else in the guard calls the user's model."""

from surefoot._replay.recorded_step import RecordedStep
from surefoot._replay.replayer import Replayer
from surefoot._replay.replays import Replays
from surefoot._replay.trials import Observer, Outcome, OutOfStep, ReplayRefused, Weights

__all__ = ["Observer", "OutOfStep", "Outcome", "RecordedStep", "ReplayRefused", "Replayer", "Replays", "Weights"]
