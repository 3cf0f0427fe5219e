"""Finds a step whose finite gradient is far enough out to do harm, before its update."""

from surefoot._checks.history import History
from surefoot._step import Finding, StepState


def gradient_spike(step: StepState, history: History) -> Finding | None:
    if not ((stats := step.stats) and stats.is_new) or stats.overflow:
        return None
    return history.spikes.judge(stats.metrics, stats.applied_norm, history.trend)
