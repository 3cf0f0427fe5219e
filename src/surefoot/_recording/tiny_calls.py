"""Tells a loop whose torch calls are so many and so small that recording them takes longer than they do."""

import math
from itertools import chain
from operator import attrgetter

from surefoot._recording.calls import Call

#: A pass with fewer calls is always recorded.
MANY_CALLS = 128
# On average. Such tensors are scalars or single samples, as in an actor-critic, and no batches.
_MAX_ELEMENTS = 128
# These take about a second to record, so a short run is recorded whole.
_CALLS_BEFORE_RESTING = 20_000
# One step in so many is recorded all the same, since the loop may have changed.
_STEPS_BETWEEN_LOOKS = 64


class TinyCalls:
    def __init__(self) -> None:
        #: How many calls the latest passes have had, as far back as all were of that kind.
        self.count = self._steps = 0
        self.input_shape: tuple[int, ...] = ()

    def note_pass(self, calls: list[Call], input_shape: tuple[int, ...]) -> None:
        shapes = list(map(attrgetter("shape"), chain.from_iterable(map(attrgetter("reads"), calls))))
        is_tiny = sum(map(math.prod, shapes)) <= _MAX_ELEMENTS * len(shapes)
        self.count, self.input_shape = self.count + len(calls) if is_tiny else 0, input_shape

    def may_rest(self) -> bool:
        """Call it as a step starts."""
        self._steps += 1
        return self.count > _CALLS_BEFORE_RESTING and self._steps % _STEPS_BETWEEN_LOOKS != 0
