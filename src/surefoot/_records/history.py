"""What the guard measured in the steps before an incident."""

from dataclasses import dataclass
from typing import NamedTuple

Series = tuple[float | None, ...]


class StepMetrics(NamedTuple):
    """One step's loss, gradient norm before clipping, and learning rate; None where it was not seen."""

    step: int
    loss: float | None
    grad_norm: float | None
    lr: float | None


@dataclass(frozen=True, kw_only=True)
class LayerHistory:
    """One series for each of `layers`, with one value for each of `steps`.

    The steps rise, with uneven gaps: they lie close together at the start of a run and in trouble. A value may be
    0, infinite or NaN. It is None where the layer had no gradient.
    """

    steps: tuple[int, ...]
    #: Module names in the model's order. A large model's modules are merged into their parents.
    layers: tuple[str, ...]
    grad_norms: tuple[Series, ...]
    weight_norms: tuple[Series, ...]

    def __post_init__(self) -> None:
        for table in (self.grad_norms, self.weight_norms):
            if len(table) != len(self.layers) or any(len(series) != len(self.steps) for series in table):
                raise ValueError("there must be one norm for each layer and step")
