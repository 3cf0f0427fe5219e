"""What it takes to repeat a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import nn, optim

    from surefoot._tensors.randomness import RandomState


class Scene(NamedTuple):
    """The state from before a step. `batch` is None where it was not seen."""

    batch: Any
    random_state: RandomState
    model: nn.Module
    optimizers: Sequence[optim.Optimizer] = ()
