"""Values in trained parameters that are not finite and do no harm, such as a CRF's forbidden transitions."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class WeightMasks:
    """Remembers those values, so that only a change of them counts."""

    def __init__(self) -> None:
        self._accepted = WeakIdKeyDictionary()
        #: Whether an update has been checked, so that a new NaN is no longer one that the model came with.
        self.has_been_checked = False

    def accept(self, parameter: Tensor) -> None:
        self._accepted[parameter] = parameter.detach().clone()

    def without(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return the tensors with zeros in place of the accepted values. Does not sync."""
        if not self._accepted:
            return tensors
        return [self._without(tensor, self._accepted.get(tensor)) for tensor in tensors]

    def covers(self, parameter: Tensor) -> bool:
        return parameter in self._accepted

    def _without(self, tensor: Tensor, accepted: Tensor | None) -> Tensor:
        if accepted is None or accepted.shape != tensor.shape:
            return tensor
        values = tensor.detach()
        return values.masked_fill(torch.isclose(values, accepted.to(values), 0, 0, equal_nan=True), 0)
