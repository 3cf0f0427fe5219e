"""The guard: evidence, then a pure policy, then action."""

from surefoot._guard.guard import Guard

__all__ = ["Guard"]
