"""What the guard measures at each step."""

from typing import NamedTuple


class Reading(NamedTuple):
    """One step's loss, gradient norm before clipping, and learning rate; None where it was not seen."""

    step: int
    loss: float | None
    grad_norm: float | None
    lr: float | None
