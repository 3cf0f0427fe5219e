"""Finds a step whose finite gradient is far enough out to do harm, before its update."""

from surefoot._checks.history import History
from surefoot._step import Finding, StepState


def gradient_spike(step: StepState, history: History) -> Finding | None:
    stats = step.stats
    return (
        history.spikes.judge(stats.metrics, stats.applied_norm)
        if stats and stats.is_new and not stats.overflow
        else None
    )
