"""Which of several samples' bad values get through an operation, since only those can do harm."""

from torch import Tensor

from surefoot._diagnosis.attribution import heal
from surefoot._diagnosis.axes import Along, SampleAxes
from surefoot._diagnosis.origins import Trail
from surefoot._diagnosis.stains import bad_elements
from surefoot._tensors.dispatch import Call
from surefoot._tensors.scan import is_finite

# Each sample costs one run of the operation in which the samples meet, which is usually the loss.
_MAX_REHEARSED_ELEMENTS = 1 << 26
# These drop no bad value.
_KEEP_ALL = {
    *("sum", "mean", "mm", "addmm", "bmm", "convolution", "stack", "cat", "mse_loss", "_softmax"),
    *("_log_softmax", "native_batch_norm", "cudnn_batch_norm", "native_layer_norm"),
}


def _keeps_all(call: Call) -> bool:
    selects = call.op.name in ("where", "masked_fill", "nan_to_num", "fmax", "fmin", "threshold_backward")
    return call.op.name in _KEEP_ALL or (call.op.is_pointwise and not selects)


def surviving_samples(
    axes: SampleAxes, trail: Trail, call: Call, index: int, output: Tensor, elements: Tensor
) -> frozenset[int] | None:
    """Return those of a trail's samples that reach the given elements of an output; None if unknown."""
    samples = trail.samples or frozenset()
    if (present := axes.samples_of(axes.tag(output), elements)) is not None:
        return samples & present or None
    inputs = [tensor for tensor in call.inputs() if not is_finite(tensor)]
    tags = {id(tensor): axes.tag(tensor) for tensor in inputs}
    separate = {key: tag for key, tag in tags.items() if isinstance(tag, Along)}
    if not separate or len(separate) < len(tags):
        # The samples have met, so the proof lasts only while nothing is dropped.
        bad = sum(int(bad_elements(tensor).count_nonzero()) for tensor in inputs)
        is_all_read = bad >= trail.steps[-1].bad if trail.steps else False
        is_saturated = bad == sum(tensor.numel() for tensor in inputs)
        return samples if is_all_read and (is_saturated or _keeps_all(call)) else None
    size = sum(tensor.numel() for tensor in call.inputs())
    if not call.is_repeatable or size * len(samples) > _MAX_REHEARSED_ELEMENTS:
        return samples if _keeps_all(call) else None

    def survives(sample: int) -> bool:
        def isolate(tensor: Tensor) -> Tensor:
            if id(tensor) not in separate:
                return tensor
            return heal(tensor, bad_elements(tensor) & ~axes.elements_of(separate[id(tensor)], tensor, sample))

        return bool((bad_elements(call.replace(isolate).rehearse()[index]) & elements).any())

    return frozenset(filter(survives, samples)) or None
