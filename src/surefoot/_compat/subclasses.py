"""The ordinary tensors inside tensor subclasses, such as DTensor and torchao's quantized tensors."""

from collections.abc import Callable

from torch import Tensor, nn

PLAIN_TYPES = frozenset({Tensor, nn.Parameter})


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, and any other tensor as it is."""
    if type(tensor) in PLAIN_TYPES or not hasattr(tensor, "to_local"):
        return tensor
    # `to_local` is slower, and under autograd returns a view.
    return tensor._local_tensor if hasattr(tensor, "_local_tensor") else tensor.detach().to_local()  # type: ignore[attr-defined]


def dispatches_itself(kind: type[Tensor]) -> bool:
    """Return whether a subclass implements torch's operations itself, so that any of them may be missing.

    Even a DTensor's `clone` may wait for other ranks.
    """
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Return the tensors in which such a subclass keeps its values."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
    return [inner for name in names if isinstance(inner := getattr(tensor, name), Tensor)]


def map_inner_tensors(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Return a subclass rebuilt around `function` of each tensor inside it, or `function` of an ordinary tensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return function(tensor)
    names, context = tensor.__tensor_flatten__()
    inner = {name: map_inner_tensors(function, getattr(tensor, name)) for name in names}
    return tensor.__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())  # type: ignore[attr-defined]


def is_fake(tensor: Tensor) -> bool:
    """Return whether a tensor was made under `FakeTensorMode`, and so has no values."""
    return type(local(tensor)).__name__ == "FakeTensor"
