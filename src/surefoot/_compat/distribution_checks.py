"""Reads what torch.distributions rejected from the frame that raised, since the error has it only as text."""

import traceback
from typing import Any

from torch import Tensor
from torch.distributions import Distribution


def failed_check(error: Exception) -> tuple[Distribution, str, Tensor, Any] | None:
    """Return the distribution, the argument's name, its value and its constraint; None for any other error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    variables = (
        frames[-1].f_locals if frames and frames[-1].f_globals.get("__name__") == Distribution.__module__ else {}
    )
    constraint, value = variables.get("constraint", variables.get("support")), variables.get("value")
    if not isinstance(error, ValueError) or constraint is None or not isinstance(value, Tensor):
        return None
    return variables["self"], variables.get("param", "value"), value, constraint
