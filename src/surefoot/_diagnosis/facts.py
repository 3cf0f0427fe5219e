"""What an operation was given and what it gave, in numbers small enough to keep."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from surefoot._records import TensorSummary
from surefoot._tensors.dispatch import Call, is_dense, tensors_in
from surefoot._tensors.summaries import summarize

_MAX_OPERANDS = 6


@dataclass(frozen=True)
class Facts:
    """An operation that made `bad` bad values among `total`, of which the first was `result`."""

    op: str
    dtype: torch.dtype
    result: float
    bad: int
    total: int
    #: By argument: numbers, and for an elementwise operation each tensor's value at the first bad element.
    values: dict[str, Any] = field(default_factory=dict)
    operands: dict[str, TensorSummary] = field(default_factory=dict)
    #: By argument, the operation that made the tensor.
    makers: dict[str, str] = field(default_factory=dict)
    output: TensorSummary | None = None
    #: Whether the operands depend on a parameter, and on a sample. In a division by zero, only the divisor counts.
    uses_weights: bool = False
    uses_batch: bool = False

    def value(self, argument: str) -> float:
        """Return an argument's number; NaN, which fails every comparison, if it has none."""
        value = self.values.get(argument)
        return value if isinstance(value, (int, float)) else math.nan


def _real(number: complex) -> float:
    if not isinstance(number, complex):
        return number
    return abs(number) if math.isfinite(number.real) else number.real


def gather_facts(call: Call, output: Tensor, elements: Tensor) -> Facts:
    """Describe the making of the given bad elements of `output`."""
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
    return Facts(call.op.name, output.dtype, result, bad, output.numel(), values, operands, output=summary)
