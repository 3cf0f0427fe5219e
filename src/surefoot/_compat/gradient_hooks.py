"""Whether code runs as soon as a parameter has its gradient, as an optimizer inside the backward pass does."""

from torch import Tensor


def acts_on_its_gradient(parameter: Tensor) -> bool:
    """The first is filled by `register_post_accumulate_grad_hook`, the second by `_apply_optimizer_in_backward`."""
    return any(getattr(parameter, name, None) for name in ("_post_accumulate_grad_hooks", "_in_backward_optimizers"))
