"""What made each tensor, which tells a zero spread from a zero count, and bad data from bad weights."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from surefoot._tensors.dispatch import Call, is_dense


class Descent(NamedTuple):
    """The operation that last wrote a tensor, and whether any parameter went into it."""

    maker: str = ""
    from_weights: bool = False


class Lineage:
    """The descent of the tensors of one pass."""

    def __init__(self, model: nn.Module) -> None:
        self._descents: WeakKeyDictionary[torch.UntypedStorage, Descent] = WeakKeyDictionary()
        for parameter in filter(is_dense, model.parameters()):
            self._descents[parameter.untyped_storage()] = Descent(from_weights=True)

    def of(self, tensor: Tensor) -> Descent:
        """Return a tensor's descent."""
        known = self._descents.get(tensor.untyped_storage()) if is_dense(tensor) else None
        return known or Descent(from_weights=tensor.requires_grad)

    def uses_weights(self, tensors: list[Tensor]) -> bool:
        """Return whether any of the tensors depends on a parameter."""
        return any(self.of(tensor).from_weights for tensor in tensors)

    def follow(self, call: Call, outputs: list[Tensor]) -> None:
        """Record the descent of a call's outputs."""
        descent = Descent(call.op.name, self.uses_weights(call.inputs()))
        for output in filter(is_dense, outputs):
            self._descents[output.untyped_storage()] = descent
