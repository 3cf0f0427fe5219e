"""What the detector reports."""

from typing import Literal, NamedTuple

Kind = Literal["spike", "divergence", "non_finite"]


class Event(NamedTuple):
    """Trouble that began at `onset` and was known at `step`, where the loss was `loss`.

    The onset of a divergence is the last step whose loss looked normal, since that step's update is the
    first that can have done the harm. `baseline` is the normal loss, or NaN if none was known yet.
    """

    kind: Kind
    step: int
    onset: int
    loss: float
    baseline: float
