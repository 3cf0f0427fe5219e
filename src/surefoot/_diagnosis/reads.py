"""Answers a trace's questions about values. On an accelerator, each would otherwise be a sync."""

import math
from collections.abc import Hashable, Iterator, Set
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from surefoot._compat.dispatch import Call
from surefoot._diagnosis.survey import Findings, is_surveyed, measurable
from surefoot._tensors.scan import is_finite, largest_magnitude
from surefoot._tensors.transfers import to_lists


class Reads:
    """Reads each answer at once, which on the CPU is free."""

    #: What the running operation's questions are about, so that like ones can be recognised.
    subject: Hashable = None

    @contextmanager
    def about(self, call: Call, copies: dict[int, Tensor], result: Any) -> Iterator[None]:
        """The questions in this block are about an operation that has just run."""
        yield

    def is_finite(self, tensor: Tensor) -> bool:
        return is_finite(tensor)

    def flags(self, flags: Tensor, question: Hashable) -> list[bool]:
        """Return the values of a boolean scalar or vector."""
        return flags.flatten().tolist()

    def any(self, elements: Tensor, question: Hashable) -> bool:
        return self.flags(elements.any(), question)[0]

    def mispredicted(self) -> set[int]:
        """Return the numbers of the operations that have had a wrong answer."""
        return set()


class PredictedReads(Reads):
    """Predicts the answers, and checks them all with one sync. A trace that had a wrong one must be run again.

    Whether a tensor is finite is known from a survey of the same pass. Any other question is read the first time,
    and after that gets the answer that it had last, since the layers of a model are alike. The questions about the
    `doubted` operations are always read.
    """

    def __init__(self, findings: Findings, doubted: Set[int]) -> None:
        self._findings, self._doubted = findings, doubted
        self._count = 0
        #: The running operation, if its answers may be predicted: its number, and which tensors are finite, by id.
        self._running: tuple[int, dict[int, bool]] | None = None
        self._op = ""
        self._answers: dict[Hashable, list[bool]] = {}
        #: An operation's number, what has yet to be read, and the prediction.
        self._unchecked: list[tuple[int, Tensor, list[bool]]] = []
        self._mispredicted: set[int] = set()

    @contextmanager
    def about(self, call: Call, copies: dict[int, Tensor], result: Any) -> Iterator[None]:
        self._op, self.subject = call.op.name, None
        if is_surveyed(call):
            number, self._count = self._count, self._count + 1
            tensors = measurable([*(copies.get(id(t), t) for t in call.inputs()), *call.outputs(result)])
            name, flags = self._findings[number] if number < len(self._findings) else ("", ())
            flags = flags if (name, len(flags)) == (self._op, len(tensors)) else (True,) * len(tensors)
            self._running = (
                None if number in self._doubted else (number, dict(zip(map(id, tensors), flags, strict=True)))
            )
        try:
            yield
        finally:
            self._running = None

    def is_finite(self, tensor: Tensor) -> bool:
        if self._running is None or (answer := self._running[1].get(id(tensor))) is None:
            return is_finite(tensor)
        self._unchecked.append((self._running[0], largest_magnitude(tensor), [answer]))
        return answer

    def flags(self, flags: Tensor, question: Hashable) -> list[bool]:
        key = self._op, self.subject, question, flags.numel()
        if self._running and key in self._answers and not flags.is_cpu:
            self._unchecked.append((self._running[0], flags, self._answers[key]))
        else:
            self._answers[key] = flags.flatten().tolist()
        return self._answers[key]

    def mispredicted(self) -> set[int]:
        unchecked, self._unchecked = self._unchecked, []
        for (number, tensor, predicted), values in zip(unchecked, to_lists([t for _, t, _ in unchecked]), strict=True):
            if predicted != (list(map(math.isfinite, values)) if tensor.is_floating_point() else values):
                self._mispredicted.add(number)
        return self._mispredicted
