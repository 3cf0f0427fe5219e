"""The torch functions whose backward pass is not their derivative, by design."""

from collections.abc import Mapping, Sequence
from typing import Any

_SAMPLING = (
    "rsample() of a gamma, beta or Dirichlet distribution has a gradient that is right on average, "
    "but is not the derivative of one draw."
)
_QUANTIZATION = "Fake quantization uses a straight-through gradient, which is not the derivative."
_GUMBEL = "gumbel_softmax(hard=True) uses a straight-through gradient, which is not the derivative."
_CTC = (
    "torch's CTC loss has the right gradient only in combination with log_softmax. "
    "Apply log_softmax to its input inside the model or loss_fn."
)
# These are only compared with names, so one that torch renames loses its explanation and nothing else.
_BY_NAME = {
    "_standard_gamma": _SAMPLING,
    "_sample_dirichlet": _SAMPLING,
    "fake_quantize_per_tensor_affine": _QUANTIZATION,
    "fake_quantize_per_channel_affine": _QUANTIZATION,
    "fused_moving_avg_obs_fake_quant": _QUANTIZATION,
}


def why_inexact(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Explain why finite differences will disagree with the gradient of this call, if they are known to."""
    if name == "ctc_loss":
        log_probs = args[0] if args else kwargs["log_probs"]
        return _CTC if log_probs.requires_grad and not _follows_log_softmax(log_probs.grad_fn) else None
    if name == "gumbel_softmax":
        return _GUMBEL if kwargs.get("hard") else None
    return _BY_NAME.get(name)


def _follows_log_softmax(node: Any) -> bool:
    """Look back through transposes, casts and other steps with one input."""
    while node is not None and not node.name().startswith("LogSoftmax"):
        node = node.next_functions[0][0] if len(node.next_functions) == 1 else None
    return node is not None
