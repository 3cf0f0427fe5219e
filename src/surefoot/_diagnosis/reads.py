"""Answers a trace's questions about values. On an accelerator, each would otherwise be a sync."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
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

    def were_right(self) -> bool:
        """Return whether every answer so far was right."""
        return True


class PredictedReads(Reads):
    """Predicts the answers, and checks them all with one sync. A trace that had a wrong one must be run again.

    A question gets the answer that it turned out to have in the previous trace. If there was none, a survey tells
    whether a tensor is finite. Any other question is read the first time, and after that gets the answer that it had
    last, since the layers of a model are alike.
    """

    def __init__(self, findings: Findings, known: dict[Hashable, list[bool]]) -> None:
        """`known` has the right answers of earlier traces of the same pass, and gets this one's."""
        self._findings, self._known = findings, known
        self._number, self._op = -1, ""
        #: Which tensors of the running operation the survey found finite, by id. None where nothing is predicted.
        self._surveyed: dict[int, bool] | None = None
        self._asked: Counter[Hashable] = Counter()
        self._latest: dict[Hashable, list[bool]] = {}
        #: A question, what has yet to be read, and the prediction.
        self._unchecked: list[tuple[Hashable, Tensor, list[bool]]] = []
        self._were_right = True

    @contextmanager
    def about(self, call: Call, copies: dict[int, Tensor], result: Any) -> Iterator[None]:
        self._op, self.subject = call.op.name, None
        self._asked.clear()
        if is_surveyed(call):
            self._number += 1
            tensors = measurable([*(copies.get(id(t), t) for t in call.inputs()), *call.outputs(result)])
            name, flags = self._findings[self._number] if self._number < len(self._findings) else ("", ())
            flags = flags if (name, len(flags)) == (self._op, len(tensors)) else (True,) * len(tensors)
            self._surveyed = dict(zip(map(id, tensors), flags, strict=True))
        try:
            yield
        finally:
            self._surveyed = None

    def is_finite(self, tensor: Tensor) -> bool:
        if self._surveyed is None or id(tensor) not in self._surveyed:
            return is_finite(tensor)
        place = list(self._surveyed).index(id(tensor))
        return self._predict(largest_magnitude(tensor), (self._op, place), [self._surveyed[id(tensor)]])[0]

    def flags(self, flags: Tensor, question: Hashable) -> list[bool]:
        kind = self._op, self.subject, question, flags.numel()
        if self._surveyed is None or flags.is_cpu:
            return super().flags(flags, question)
        if kind not in self._latest and self._key(kind) not in self._known:
            self._latest[kind] = super().flags(flags, question)
        self._latest[kind] = self._predict(flags, kind, self._latest.get(kind, []))
        return self._latest[kind]

    def were_right(self) -> bool:
        unchecked, self._unchecked = self._unchecked, []
        for (key, tensor, predicted), values in zip(unchecked, to_lists([t for _, t, _ in unchecked]), strict=True):
            self._known[key] = list(map(math.isfinite, values)) if tensor.is_floating_point() else values
            self._were_right &= self._known[key] == predicted
        return self._were_right

    def _key(self, kind: Hashable) -> Hashable:
        return self._number, kind, self._asked[kind]

    def _predict(self, unread: Tensor, kind: Hashable, otherwise: list[bool]) -> list[bool]:
        answer = self._known.get(key := self._key(kind), otherwise)
        self._asked[kind] += 1
        self._unchecked.append((key, unread, answer))
        return answer
