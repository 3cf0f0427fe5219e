"""The function through which `clip_grad_norm_` computes the norm, under whatever name it was imported."""

from types import ModuleType

from torch.nn.utils import clip_grad

from surefoot._compat.probing import Feature

TOTAL_NORM = Feature(
    lambda: getattr(*total_norm_function()),
    without="Gradient clipping with error_if_nonfinite=True raises before the guard can skip the step.",
)


def total_norm_function() -> tuple[ModuleType, str]:
    """Return the owner and the name of `function(tensors, norm_type, error_if_nonfinite, foreach)`."""
    return clip_grad, "_get_total_norm"
