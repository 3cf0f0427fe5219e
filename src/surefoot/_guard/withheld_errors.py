"""An error over a NaN is withheld because the guard will skip the update. If another optimizer steps, it is raised."""

from weakref import WeakSet

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from surefoot._patching import own_calls
from surefoot._state.optimizer import parameters_of
from surefoot._tensors.scan import all_tensors_finite

GUARDED: "WeakSet[Optimizer]" = WeakSet()


def raise_at_unguarded_update(error: Exception, parameters: set[int]) -> RemovableHandle:
    """Until the handle is removed, keep an optimizer that no guard has from applying bad gradients to `parameters`."""

    def check(optimizer: Optimizer, *_: object) -> None:
        if optimizer not in GUARDED and not own_calls.depth:
            gradients = [p.grad for p in parameters_of(optimizer) if id(p) in parameters and p.grad is not None]
            if not all_tensors_finite(gradients):
                handle.remove()
                raise error

    handle = register_optimizer_step_pre_hook(check)
    return handle
