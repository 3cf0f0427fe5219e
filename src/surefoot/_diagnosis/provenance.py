"""Where a non-finite value was made, what that operation was given, and the operations it has passed since."""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot._compat.dispatch import Call, is_dense, tensors_in
from surefoot._diagnosis.kept_tensors import Attribute
from surefoot._diagnosis.sites import Site
from surefoot._records import TensorSummary
from surefoot._tensors.summaries import summarize

_MAX_OPERANDS = 6
# The first steps show where the value spread, and the last ones where it did harm.
_FIRST_STEPS, _LAST_STEPS = 10, 3
#: An operation that is not elementwise adds this much to a value's age, and an elementwise one adds 1.
SPREAD_AGE = 16
_clock = count()

_MOVES_MASK = {"clone", "copy", "_to_copy", "cat", "stack", "repeat", "constant_pad_nd", "index_put", "scatter"}
_APPLIES_MASK = {"add", "baddbmm", "where", "masked_fill", "triu", "tril", "minimum"}
#: These pass a mask of -inf on as a mask. Any other operation uses it as a number.
KEEPS_MASK = {*_MOVES_MASK, *_APPLIES_MASK, "sub", "rsub", "mul", "div", "_log_softmax"}
_CONSUMES_MASK = ("softmax", "attention", "logsumexp")


class Producer(NamedTuple):
    """What last wrote to a tensor: an operation, or for one that the step has only read or cast, nothing."""

    op: str = ""
    #: The parameter or buffer that it is.
    name: str | None = None
    uses_weights: bool = False
    #: Whether it holds integers, or is a sum or a product of such tensors.
    is_count: bool = False
    #: Whether it depends on a loss whose labels were all `ignore_index`.
    has_no_labels: bool = False
    #: For memory that no operation has written yet, where it was allocated.
    allocation: Site | None = None


@dataclass(frozen=True)
class OpRecord:
    """An operation that made `bad` non-finite values among `total`, of which the first was `result`."""

    op: str
    dtype: torch.dtype
    result: float
    bad: int
    total: int
    #: By argument: numbers, and for an elementwise operation each tensor's value at the first bad element.
    values: dict[str, Any] = field(default_factory=dict)
    operands: dict[str, TensorSummary] = field(default_factory=dict)
    producers: dict[str, Producer] = field(default_factory=dict)
    output: TensorSummary | None = None
    #: Whether the operands depend on samples and on no parameter. In a division by zero, only the divisor counts.
    uses_only_data: bool = False

    def value(self, argument: str) -> float:
        """Return an argument's number; NaN, which fails every comparison, if it has none."""
        value = self.values.get(argument)
        return value if isinstance(value, (int, float)) else math.nan

    def producer(self, argument: str) -> Producer:
        return self.producers.get(argument, Producer())

    @property
    def has_infinity(self) -> bool:
        """Whether an argument was infinite."""
        in_tensor = any(summary.posinf or summary.neginf for summary in self.operands.values())
        return in_tensor or any(math.isinf(self.value(name)) for name in self.values)


def _real(number: complex) -> float:
    if not isinstance(number, complex):
        return number
    return abs(number) if math.isfinite(number.real) else number.real


def record_op(call: Call, output: Tensor, elements: Tensor) -> OpRecord:
    """Describe how the given non-finite elements of `output` were made."""
    first = tuple(torch.unravel_index(elements.flatten().byte().argmax(), elements.shape))
    values: dict[str, Any] = {}
    operands: dict[str, TensorSummary] = {}
    for name, argument in call.named.items():
        if isinstance(argument, (int, float, str)):
            values[name] = argument
        elif name not in call.op.unread and len(operands) < _MAX_OPERANDS:
            for tensor in tensors_in(argument)[:1]:
                operands[name] = summarize("input" if name == "self" else name, tensor)
                if call.op.is_pointwise and is_dense(tensor):
                    values[name] = _real(tensor.to(output.device).expand(output.shape)[first].item())
    result, bad = _real(output[first].item()), int(elements.count_nonzero())
    summary = summarize("result", output)
    return OpRecord(call.op.name, output.dtype, result, bad, output.numel(), values, operands, output=summary)


class Kind(IntEnum):
    """How a non-finite value came to be."""

    #: It was in the model, or in a tensor kept from an earlier step.
    STATE = 0
    INPUT = 1
    COMPUTED = 2
    #: It was written by code that bypasses the dispatcher, or on another thread.
    UNTRACED = 3
    #: It came from another rank.
    REMOTE = 4
    #: It is an infinity written on purpose, as in a mask.
    DELIBERATE = 5


@dataclass(frozen=True, eq=False)
class Origin:
    """Where non-finite values begin. `name` is a path in the batch, or the name of a tensor of the model."""

    kind: Kind
    site: Site | None = None
    name: str | None = None
    record: OpRecord | None = None
    #: For an embedding table with few non-finite rows, those rows; after a lookup, the ones that it read.
    rows: tuple[int, ...] = ()
    #: For untraced values, an origin whose values the untraced code may only have passed on.
    earlier: "Origin | None" = None
    #: For a tensor that a module keeps outside its parameters and buffers, the attribute.
    attribute: Attribute | None = None
    #: For an input, the user's name for it, and whether the model has computed it in an earlier step.
    written: str | None = None
    is_result: bool = False
    time: int = field(default_factory=lambda: next(_clock))

    @classmethod
    def found_in(cls, tensor: Tensor, kind: Kind, **fields: Any) -> "Origin":
        """Return the origin of values that no traced operation made."""
        summary = summarize(fields.get("name") or "", tensor)
        value = math.nan if summary.nan else math.inf if summary.posinf else -math.inf
        return cls(
            kind, record=OpRecord("", tensor.dtype, value, summary.bad, tensor.numel(), output=summary), **fields
        )

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for origins that are the same mistake, as in the iterations of a loop."""
        return self.kind, self.site, self.name, self.record and self.record.op  # a derivative is several operations

    @property
    def is_carried(self) -> bool:
        """Whether each step hands it to the next, as a hidden state. Ask once the forward pass is over."""
        return self.is_result or bool(self.attribute and self.attribute.has_changed)

    @property
    def is_uninitialised(self) -> bool:
        return bool(self.record and allocates(self.record.op))

    @property
    def is_own(self) -> bool:
        """Whether it is a fault of this rank. The contents of a buffer that is yet to be filled are not."""
        if self.kind is Kind.COMPUTED:
            return not self.is_uninitialised
        return self.kind < Kind.COMPUTED and self.name is not None


def allocates(op: str) -> bool:
    """Return whether an operation returns uninitialised memory."""
    return op.startswith(("empty", "new_empty"))


class PathStep(NamedTuple):
    """An operation that gave `bad` non-finite values among `total`. The count is read only if it is shown."""

    site: Site
    bad: Tensor
    total: int


@dataclass(frozen=True, eq=False)
class Provenance:
    """The path from an origin to the non-finite values in one tensor."""

    origin: Origin
    steps: tuple[PathStep, ...] = ()
    age: int = 0
    #: The samples from which the values are proven to come.
    samples: frozenset[int] | None = None
    #: For a deliberate infinity, the first operation that used it as a number and not as a mask.
    misuse: Origin | None = None
    #: For a -inf that no traced operation made, its origin if it turns out not to be a mask.
    otherwise: Origin | None = None

    @property
    def precedence(self) -> tuple[Kind, bool, int]:
        """Where values from two origins meet, the lesser one is blamed.

        A replay finds in an attribute what the step itself has left there, so the step's own faults come first.
        """
        origin = self.origin
        return (Kind.COMPUTED, True, origin.time) if origin.attribute else (origin.kind, False, origin.time)

    def extend(self, step: PathStep | None, *, spreads: bool) -> "Provenance":
        """Return the path one operation longer. None stands for one whose values were not counted."""
        steps = self.steps
        if step:
            steps = (*steps[:_FIRST_STEPS], *steps[_FIRST_STEPS:][1 - _LAST_STEPS :], step)
        return replace(self, steps=steps, age=self.age + (SPREAD_AGE if spreads else 1))

    def join(self, other: "Provenance") -> "Provenance":
        """Return one provenance for two with the same origin."""
        if other is self:
            return self
        first = min(self, other, key=lambda source: source.precedence)
        samples = self.samples | other.samples if self.samples and other.samples else None
        return replace(first, samples=samples, age=max(self.age, other.age))

    def presuming_mask(self, tensor: Tensor) -> "Provenance":
        """Allow for a -inf being a mask. In a matrix of zeros it is one; elsewhere its use will decide."""
        if not may_be_mask(tensor):
            return self
        mask = Origin(Kind.DELIBERATE, name=self.origin.name)
        is_certain = tensor.dim() > 1 and bool(((tensor == 0) | tensor.isneginf()).all())
        return Provenance(mask) if is_certain else replace(self, origin=mask, otherwise=self.origin)

    def used_by(self, op: str) -> "Provenance":
        """Decide whether a presumed mask is one, if this operation shows it."""
        if self.otherwise is None or op in _MOVES_MASK or op in _APPLIES_MASK:
            return self
        is_mask = any(part in op for part in _CONSUMES_MASK)
        return replace(self, origin=self.origin if is_mask else self.otherwise, otherwise=None)


def may_be_mask(tensor: Tensor) -> bool:
    """Return whether a tensor's only non-finite value is -inf."""
    return not tensor.is_complex() and bool((tensor < math.inf).all())


def nonfinite_elements(tensor: Tensor) -> Tensor:
    """Return where a tensor is NaN or infinite."""
    if tensor.dtype.itemsize == 1:
        tensor = tensor.float()
    if tensor.is_cpu or tensor.is_complex():
        return (tensor * 0).bool()  # several times faster than isfinite
    return tensor.lt(math.inf).logical_and_(tensor > -math.inf).logical_not_()  # with no temporary of its size
