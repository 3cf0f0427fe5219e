"""Makes a kernel's checks of its arguments before it runs. On CUDA they are assertions, and one ends the process."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot._compat.dispatch import Call, OpDispatchMode, is_dense
from surefoot._tensors.transfers import to_lists

PROBABILITY, _NOT_NEGATIVE = "between 0 and 1", "at least 0"
_WEIGHTS = "finite and at least 0, with a positive sum"
_TESTS: dict[str, Callable[[Tensor], Tensor]] = {
    PROBABILITY: lambda x: (x >= 0) & (x <= 1),
    _NOT_NEGATIVE: lambda x: x >= 0,
    _WEIGHTS: lambda x: (x >= 0) & x.isfinite() & (x != 0).any(-1, keepdim=True),
    "true": Tensor.bool,
}
#: What each kernel requires of its arguments' values.
_REQUIREMENTS = {
    "binary_cross_entropy": {"self": PROBABILITY, "target": PROBABILITY},
    "bernoulli": {"self": PROBABILITY, "p": PROBABILITY},
    "multinomial": {"self": _WEIGHTS},
    "normal": {"std": _NOT_NEGATIVE},
    "poisson": {"self": _NOT_NEGATIVE},
    "_assert_async": {"self": "true"},
}


class InvalidArgument(NamedTuple):
    """A tensor that an operation or a distribution rejects, because of the `invalid` elements."""

    op: str
    name: str
    tensor: Tensor
    invalid: Tensor
    #: Completes "It must be ...".
    requirement: str


class InvalidArgumentError(RuntimeError):
    def __init__(self, argument: InvalidArgument) -> None:
        super().__init__(f"All elements of the {argument.name} of {argument.op} should be {argument.requirement}.")
        self.argument = argument


class InvalidIndexError(IndexError, RuntimeError):
    """On the CPU, some kernels raise the one and some the other."""


class KernelChecks:
    """The checks of one pass. Each syncs the device, but for those of indexing, of which a pass may do much."""

    def __init__(self) -> None:
        #: An operation, the bounds of some of its indices, and their extremes.
        self._unread: list[tuple[str, int, int, Tensor]] = []

    def checked(self, call: Call) -> Call:
        """Raise if a kernel would reject its arguments, or return a call that it accepts and leave that to `verify`."""
        _check_values(call)
        name = call.op.name
        if not (call.op.is_builtin and name in _INDICES and all(map(is_dense, call.inputs()))):
            return call
        ranges = [each for each in _INDICES[name](call.named) if each.indices.numel()]
        self._unread += [(name, start, end, torch.stack(indices.aminmax())) for indices, start, end in ranges]
        if name not in _INDEXING or not all(start < end and not indices.is_cpu for indices, start, end in ranges):
            self.verify()
            return call

        def clamped(tensor: Tensor) -> Tensor:
            own = [each for each in ranges if each.indices is tensor]
            return tensor.clamp(max(r.start for r in own), min(r.end for r in own) - 1) if own else tensor

        return call.replace(clamped)

    def verify(self) -> None:
        """Raise if an index has been out of range."""
        unread, self._unread = self._unread, []
        for (op, start, end, _), (low, high) in zip(unread, to_lists([each[-1] for each in unread]), strict=True):
            if low < start or high >= end:
                value = low if low < start else high
                raise InvalidIndexError(f"{op} was given {value}, which is out of range ({start} to {end - 1}).")


def _check_values(call: Call) -> None:
    for name, requirement in _REQUIREMENTS.get(call.op.name, {}).items():
        tensor = call.named.get(name)
        is_output = name == "self" and "p" in call.op.arguments  # it only gives the shape
        if isinstance(tensor, Tensor) and is_dense(tensor) and not is_output:
            invalid = ~_TESTS[requirement](tensor)
            if invalid.any():
                label = "input" if name == "self" else name
                raise InvalidArgumentError(InvalidArgument(call.op.name, label, tensor, invalid, requirement))


@contextmanager
def arguments_checked() -> Iterator[None]:
    """Check every operation of the block."""
    checks = KernelChecks()
    with OpDispatchMode(lambda call: checks.checked(call).run()):
        yield
    checks.verify()


class _Range(NamedTuple):
    """Integers that must be at least `start` and less than `end`."""

    indices: Tensor
    start: int
    end: int


_Ranges = Iterator[_Range]


def _subscripts(named: dict[str, Any]) -> _Ranges:
    sizes = list(named["self"].shape)
    for index in named["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if sizes and index is not None and not is_mask:
            yield _Range(index, -sizes[0], sizes[0])
        del sizes[: index.dim() if is_mask else 1]


def _length(named: dict[str, Any]) -> int:
    return named["self"].size(named["dim"]) if named["self"].dim() else 1


def _along_dim(named: dict[str, Any]) -> _Ranges:
    yield _Range(named["index"], 0, _length(named))


def _along_dim_from_either_end(named: dict[str, Any]) -> _Ranges:
    yield _Range(named["index"], -_length(named), _length(named))


def _flat(named: dict[str, Any]) -> _Ranges:
    yield _Range(named["index"], -named["self"].numel(), named["self"].numel())


def _rows(named: dict[str, Any]) -> _Ranges:
    yield _Range(named["indices"], 0, len(named["weight"] if "weight" in named else named["self"]))
    if "offsets" in named:
        yield _Range(named["offsets"], 0, len(named["indices"]) + 1)


def _classes(named: dict[str, Any], start: int = 0) -> _Ranges:
    scores, target = named["self"], named["target"].long()
    if "ignore_index" in named:
        target = target.masked_fill(target == named["ignore_index"], 0)
    yield _Range(target, start, scores.size(min(1, scores.dim() - 1)) if scores.dim() else 1)


def _pooled_positions(named: dict[str, Any]) -> _Ranges:
    yield _Range(named["indices"], 0, math.prod(named["output_size"]))


def _masked_count(named: dict[str, Any]) -> _Ranges:
    mask = torch.broadcast_tensors(named["mask"], named["self"])[0]
    yield _Range(mask.count_nonzero(), 0, named["source"].numel() + 1)


def _repeats(named: dict[str, Any]) -> _Ranges:
    if isinstance(repeats := named["repeats"], Tensor) and (total := named.get("output_size")) is not None:
        yield from (_Range(repeats, 0, total + 1), _Range(repeats.sum(), total, total + 1))


def _coordinates(named: dict[str, Any]) -> _Ranges:
    yield from (_Range(row, 0, size) for row, size in zip(named["indices"], named["size"], strict=False))


#: Their derivatives are among them too, so no kernel of a backward pass gets indices that have not been clamped.
_INDEXING: dict[str, Callable[[dict[str, Any]], _Ranges]] = {
    **dict.fromkeys(("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"), _subscripts),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _along_dim),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _along_dim),
    "index_fill": _along_dim_from_either_end,
    **dict.fromkeys(("take", "put"), _flat),
}
_INDICES: dict[str, Callable[[dict[str, Any]], _Ranges]] = _INDEXING | {
    **dict.fromkeys(("embedding", "embedding_renorm", "_embedding_bag", "_embedding_bag_forward_only"), _rows),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"), _classes),
    "multilabel_margin_loss_forward": lambda named: _classes(named, start=-1),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _pooled_positions),
    "masked_scatter": _masked_count,
    "repeat_interleave": _repeats,
    "_sparse_coo_tensor_with_dims_and_tensors": _coordinates,
}
