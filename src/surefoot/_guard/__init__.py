"""The guard. Adapters and hooks report events, checks return findings, and one pure policy decides."""

from surefoot._guard.controller import StepController
from surefoot._guard.guard import Guard, attach, check_options

__all__ = ["Guard", "StepController", "attach", "check_options"]
