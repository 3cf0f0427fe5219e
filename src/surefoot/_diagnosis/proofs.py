"""Which of several samples' bad values get through an operation, since only those can do harm."""

from torch import Tensor

from surefoot._diagnosis.attribution import heal
from surefoot._diagnosis.axes import Along, SampleAxes
from surefoot._diagnosis.stains import bad_elements
from surefoot._tensors.dispatch import Call
from surefoot._tensors.scan import is_finite

# Each sample costs one run of the operation in which the samples meet, which is usually the loss.
_MAX_REHEARSED_ELEMENTS = 1 << 26
# These drop no bad value.
_KEEP_ALL = (
    "sum",
    "mean",
    "mm",
    "addmm",
    "stack",
    "cat",
    "mse_loss",
    "native_batch_norm",
    "cudnn_batch_norm",
)


def surviving_samples(
    axes: SampleAxes, samples: frozenset[int], call: Call, index: int, output: Tensor, elements: Tensor
) -> frozenset[int] | None:
    """Return those of `samples` that reach the given elements of a call's output; None if that is unknown."""
    if (present := axes.samples_of(axes.tag(output), elements)) is not None:
        return samples & present or None
    tags = {id(tensor): axes.tag(tensor) for tensor in call.inputs() if not is_finite(tensor)}
    separate = {key: tag for key, tag in tags.items() if isinstance(tag, Along)}
    if not tags or len(separate) < len(tags):  # they have met before
        selects = call.op.name in ("where", "masked_fill") or not call.op.is_pointwise
        return None if selects and call.op.name not in _KEEP_ALL and output.numel() > 1 else samples
    size = sum(tensor.numel() for tensor in call.inputs())
    if not call.is_repeatable or size * len(samples) > _MAX_REHEARSED_ELEMENTS:
        return samples if call.op.name in _KEEP_ALL else None

    def survives(sample: int) -> bool:
        def isolate(tensor: Tensor) -> Tensor:
            if id(tensor) not in separate:
                return tensor
            return heal(
                tensor, bad_elements(tensor) & ~axes.elements_of(separate[id(tensor)], tensor, sample)
            )

        return bool((bad_elements(call.replace(isolate).rehearse()[index]) & elements).any())

    return frozenset(filter(survives, samples)) or None
