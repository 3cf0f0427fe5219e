"""What the gradient checks of both frameworks share."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from surefoot._gradients import PhaseChecks
from surefoot._tensors.losses import LossFunction, require_loss_fn
from surefoot._tensors.trees import map_leaves


@dataclass(eq=False)
class BatchChecks(PhaseChecks):
    """Keeps one batch of each phase until it has been checked."""

    #: `loss_fn(model, batch)`, in place of the loss that the framework trains on.
    loss_fn: LossFunction | None = field(default=None, kw_only=True)
    _batches: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss_fn is not None:
            require_loss_fn(self.loss_fn)

    def _keep(self, mode: str, batch: Any) -> None:
        if mode in self.modes:
            self._batches[mode] = map_leaves(lambda leaf: leaf, batch)  # the step may pop its labels

    def _check_kept(self, mode: str, model: nn.Module, training_loss: LossFunction) -> None:
        self._check_batch(mode, model, self._batches.pop(mode), self.loss_fn or training_loss)
