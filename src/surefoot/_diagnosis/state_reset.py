"""A replay finds in the model the state that the last step has left there, although the loop may reset it each step."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from surefoot._diagnosis.kept_tensors import Attribute, tensor_attributes
from surefoot._diagnosis.provenance import may_be_mask
from surefoot._replay import Observer
from surefoot._tensors.scan import nonfinite_among


class StateReset(Observer):
    """Starts a replay with zeros for the bad values in the modules' attributes. Its sandbox undoes that."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = nn.ModuleList(modules)
        self._reset: list[Attribute] = []
        #: Whether the pass replaced none of them. Then they are no state, and the run will meet them again.
        self.hid_constants = False

    def watching(self, inputs: Any) -> AbstractContextManager[object]:
        kept = list(tensor_attributes(self._modules))
        bad = [
            each for each, tensor in nonfinite_among((each, each.tensor) for each in kept) if not may_be_mask(tensor)
        ]
        self._reset = [each.replaced_by(each.tensor.detach().nan_to_num(0, 0, 0)) for each in bad]
        for each in kept:
            if each.tensor.grad_fn and each not in bad:  # the step's backward pass has freed that graph
                each.replaced_by(each.tensor.detach())
        return nullcontext()

    def conclude(self) -> None:
        self.hid_constants = bool(self._reset) and not any(each.has_changed for each in self._reset)
