"""Follows the sample axis from the batch, for as long as each value depends on one sample alone.

The axis is kept by storage, as a stride, so every view of a tensor finds it without a rule of its own. An
operation that has no rule here loses the axis, so samples may go unnamed, but are never named wrongly.
"""

from enum import Enum
from itertools import compress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from surefoot._compat.dispatch import Call, is_dense
from surefoot._compat.graph import running_node


class Along(NamedTuple):
    """Index `i` on `dim` belongs to sample `i // run % size`. As a storage's tag, `dim` is unused."""

    dim: int
    run: int


class Mixed(Enum):
    """The values may depend on several samples."""

    MIXED = 0


MIXED = Mixed.MIXED
#: An int is the one sample that a whole tensor belongs to. None is a tensor that depends on no sample.
Tag = Along | int | Mixed | None

# These treat the slices along their first axis separately.
_BY_FIRST_AXIS = ("convolution", "pool", "upsample", "pad", "attention", "bmm", "group_norm", "linalg", "grid")
_BY_FIRST_AXIS_NAMES = ("mm", "addmm", "nll_loss_forward", "nll_loss2d_forward", "im2col", "_cdist_forward")
_ELEMENTWISE = ("dropout", "mse_loss", "l1_loss", "huber_loss", "binary_cross_entropy", "log_sigmoid")
_BY_DIM = ("softmax", "cum", "fft", "sum", "mean", "std", "var", "norm", "max", "min", "prod", "sort", "topk")
_BY_DIM_NAMES = ("cat", "stack", "gather", "scatter", "scatter_add", "any", "all", "median", "glu", "flip", "roll")


class SampleAxes:
    """Knows, for the tensors of one pass, which values belong to which of the batch's `size` samples."""

    def __init__(self, size: int, other_size: int | None = None) -> None:
        self.size = size
        #: The length of another axis that may be the samples', if the pass keeps it for longer than this one.
        self._other_size = other_size if other_size != size else None
        #: Whether the pass has treated the supposed samples as steps in time, or as fields.
        self.is_refuted = False
        self._tags: WeakKeyDictionary[torch.UntypedStorage, Tag] = WeakKeyDictionary()

    def mark(self, tensor: Tensor, tag: Tag) -> None:
        """Record the tag of a tensor, which may be a part of its storage."""
        if tag is None or not is_dense(tensor):
            return
        storage = tensor.untyped_storage()
        if isinstance(tag, Along):
            fits = tag.dim < tensor.dim() and tensor.size(tag.dim) % (tag.run * self.size) == 0
            tag = Along(0, tensor.stride(tag.dim) * tag.run) if fits and tensor.stride(tag.dim) else MIXED
        is_part = tensor.numel() * tensor.element_size() < storage.nbytes()
        if is_part and self._tags.get(storage, tag) != tag:
            tag = MIXED
        self._tags[storage] = tag

    def tag(self, tensor: Tensor) -> Tag:
        """Return a tensor's tag."""
        if not is_dense(tensor):
            return MIXED
        tag = self._tags.get(tensor.untyped_storage())
        if not isinstance(tag, Along):
            return tag
        period, offset = tag.run * self.size, int(tensor.storage_offset())
        reach, found = offset % tag.run, None
        for dim, (length, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            if length == 1 or stride % period == 0:
                continue
            if tag.run % stride == 0 and length * stride % period == 0:
                found = Along(dim, tag.run // stride)
            else:
                reach += (length - 1) * stride
        first = offset // tag.run % self.size
        if reach >= tag.run or (found and first):
            return MIXED
        return found or first

    def samples_of(self, tag: Tag, elements: Tensor) -> frozenset[int] | None:
        """Return the samples that the marked elements of a tensor with that tag belong to, if known."""
        if isinstance(tag, int):
            return frozenset([tag])
        if not isinstance(tag, Along):
            return None
        return frozenset(compress(range(self.size), self.has_marked(tag, elements).tolist()))

    def has_marked(self, tag: Along, elements: Tensor) -> Tensor:
        """Return, for each sample, whether any of its elements is marked."""
        marked = elements.movedim(tag.dim, 0).reshape(elements.size(tag.dim), -1).any(1)
        padding = marked.new_zeros(-len(marked) % (self.size * tag.run))
        return torch.cat([marked, padding]).view(-1, self.size, tag.run).any(2).any(0)

    def elements_of(self, tag: Along, tensor: Tensor, sample: int) -> Tensor:
        """Return a mask, to be broadcast, of a sample's elements in a tensor with that tag."""
        owners = torch.arange(tensor.size(tag.dim), device=tensor.device) // tag.run % self.size
        return (owners == sample).view(-1, *[1] * (tensor.dim() - tag.dim - 1))

    def follow(self, call: Call, outputs: list[Tensor]) -> None:
        """Tag the outputs of a call."""
        tagged = [(tensor, tag) for tensor in call.inputs() if (tag := self.tag(tensor)) is not None]
        if not tagged:
            return
        for output in outputs:
            tag = self._carry(call, tagged, output)
            self.mark(output, tag)
            if tag is MIXED and output.shape[:1] == (self._other_size,):
                self.is_refuted |= running_node() is None

    def _carry(self, call: Call, tagged: list[tuple[Tensor, Along | int | Mixed]], output: Tensor) -> Tag:
        tags = [tag for _, tag in tagged]
        if len(tags) > 1 and all(isinstance(tag, int) for tag in tags):
            if call.op.name == "stack" and tags == list(range(self.size)):
                return Along(call.named.get("dim", 0) % output.dim(), 1)
            # Samples' losses are added up, but only the steps of a recurrence add up whole states.
            if call.op.is_pointwise and output.numel() > 1 and len(set(tags)) > 1:
                self.is_refuted |= running_node() is None
        if call.op.name == "cat" and _joins_views(call, tagged, output):
            return tags[0]
        carried = {_through(call, t, tag, output) if isinstance(tag, Along) else tag for t, tag in tagged}
        return carried.pop() if len(carried) == 1 else MIXED

    def check_sequence(self, sequence: Tensor, batch_first: bool) -> None:
        """Compare the axis with the one on which a recurrent or attention layer takes its samples."""
        samples, time = (0, 1) if batch_first else (1, 0)
        tag = self.tag(sequence)
        if isinstance(tag, Along):
            self.is_refuted |= tag.dim == time
        else:
            self.is_refuted |= sequence.size(time) == self.size != sequence.size(samples)


def _joins_views(call: Call, tagged: list[tuple[Tensor, Along | int | Mixed]], output: Tensor) -> bool:
    """Return whether a `cat` puts whole batches one after another, so that the samples come round again."""
    first = tagged[0][1]
    is_along = isinstance(first, Along) and first.dim == call.named.get("dim", 0) % output.dim()
    return is_along and len(tagged) == len(call.inputs()) and all(tag == first for _, tag in tagged)


def _through(call: Call, tensor: Tensor, tag: Along, output: Tensor) -> Along | Mixed:
    """Return where an input's sample axis is in the output."""
    name, named = call.op.name, call.named
    if call.op.is_pointwise or any(part in name for part in _ELEMENTWISE):
        dim = tag.dim + output.dim() - tensor.dim()
    elif name == "embedding":
        dim = tag.dim if tensor is named["indices"] else -1
    elif name == "index" and len(named["indices"]) == 1:  # a table looked up by each sample's own index
        dim = tag.dim if tensor is named["indices"][0] and tensor.dtype is not torch.bool else -1
    elif name == "_ctc_loss":
        dim = 0 if tag.dim == (tensor is named["log_probs"]) else -1
    elif name == "native_layer_norm":
        dim = tag.dim if tag.dim < tensor.dim() - len(named["normalized_shape"]) else -1
    elif name.startswith("native_layer_norm") or "batch_norm" in name:
        is_per_sample = not named.get("training", named.get("train", False))
        dim = tag.dim if is_per_sample and output.dim() == tensor.dim() else -1
    elif name in _BY_DIM_NAMES or (any(part in name for part in _BY_DIM) and "dim" in call.op.arguments):
        dim = _after_dims(call, tensor, tag.dim, output)
    elif name in _BY_FIRST_AXIS_NAMES or any(part in name for part in _BY_FIRST_AXIS):
        is_right_factor = name in ("mm", "addmm") and tensor is named["mat2"]
        is_one_matrix = name.startswith("linalg") and tensor.dim() < 3
        dim = 0 if tag.dim == 0 and not (is_right_factor or is_one_matrix) else -1
    else:
        dim = -1
    kept = 0 <= dim < output.dim() and output.size(dim) == tensor.size(tag.dim)
    return Along(dim, tag.run) if kept else MIXED


def _after_dims(call: Call, tensor: Tensor, axis: int, output: Tensor) -> int:
    """Return where an axis is after an operation along `dim`; -1 if it is one of those."""
    given = call.named.get("dim", call.named.get("dims", 0 if call.op.name in ("cat", "stack") else ()))
    if call.op.name == "stack":
        return axis + (given % output.dim() <= axis)
    dims = [dim % tensor.dim() for dim in ([given] if isinstance(given, int) else given or [])]
    if not dims or axis in dims:
        return -1
    return axis if output.dim() == tensor.dim() else axis - sum(dim < axis for dim in dims)
