"""Finds the samples that cause a fault, by running the step on parts of the batch.

A sample is named only when the step no longer fails without the named ones, and fails again with it.
"""

import bisect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from surefoot._diagnosis.batch_dim import Layout
from surefoot._failures import failures
from surefoot._replay import ReplayRefused
from surefoot._tensors.trees import Node, parse_batch

_PROBES = 8
_LEFT_OUT_PARTS = 16


class SearchResult(NamedTuple):
    """The samples that cause the fault, if they were found; or that the step fails whichever samples it is given."""

    samples: list[int] | None = None
    is_everywhere: bool = False


def replay_limit(size: int) -> int:
    """Return how many replays a search may use on a batch of that size."""
    return 32 + 6 * math.ceil(math.log2(size))


@dataclass(frozen=True)
class Selection:
    """Makes a new batch of some samples of another."""

    layout: Layout
    samples: list[int]

    def __call__(self, batch: Any) -> Any:
        return self.layout.select(parse_batch(batch), self.samples)


def search_batch(
    layout: Layout, batch: Node, fails: Callable[[Selection], bool], proven: list[int] | None, *, uses_rng: bool
) -> SearchResult:
    """Search a batch that fails. `fails(selection)` runs the step on some of its samples."""
    # A replay checks the indices of torch's own kernels. Another library's would read past the end of a smaller batch.
    replays_left, needs_full_batch = replay_limit(layout.size), layout.may_index_samples(batch)

    def outcome(samples: list[int]) -> bool | None:
        nonlocal replays_left
        if (replays_left := replays_left - 1) < 0:
            raise ReplayRefused("the search has used all its replays")
        try:
            return fails(Selection(layout, samples))
        except ReplayRefused:
            raise
        except failures():  # the step cannot take a batch of this size
            return None

    def fails_on(samples: list[int]) -> bool | None:
        """Leave the other samples out, or where the step cannot do without them, fill their places."""
        nonlocal needs_full_batch
        if not needs_full_batch:
            if (result := outcome(samples)) is not None:
                return result
            needs_full_batch = len(samples) > 2
        chosen = set(samples)
        return outcome([i if i in chosen else samples[i % len(samples)] for i in range(layout.size)])

    try:
        result = Search(layout.size, fails_on).run(proven)
        if result == SearchResult() and uses_rng and not needs_full_batch:
            needs_full_batch = True  # a sample that keeps its place keeps its dropout mask
            result = Search(layout.size, fails_on).run(proven)
    except ReplayRefused:
        return SearchResult()
    return result


class Search:
    """A search among `size` samples that fail together. `fails(samples)` runs the step on some of them.

    It returns None where it cannot tell, as when the step raises.
    """

    def __init__(self, size: int, fails: Callable[[list[int]], bool | None]) -> None:
        self._all, self._run = list(range(size)), fails
        self._outcomes: dict[tuple[int, ...], bool | None] = {tuple(self._all): True, (): False}

    def run(self, proven: list[int] | None) -> SearchResult:
        """Search, unless the samples that a trace has `proven` turn out to be all."""
        if proven and self._is_needed(proven):
            return SearchResult(proven)
        spaced = self._all[:: math.ceil(len(self._all) / _PROBES)]
        if all(self._fails([sample]) for sample in spaced):
            return self._leave_one_out()
        groups = [[sample] for sample in self._failing_alone(self._all)]
        rest = self._without([sample for (sample,) in groups])
        while self._fails(rest):
            if (group := self._failing_group(rest)) is None:
                return self._leave_one_out()._replace(is_everywhere=False)
            groups.append(group)
            # The first of a pair stays, so that a third of its kind is found too.
            rest = [sample for sample in rest if sample != group[-1]]
        if self._fails(rest) is None:
            return SearchResult()
        # A part of a batch can fail where the whole would not, since a mean gives each sample more weight.
        causes = sorted({sample for group in groups if self._fails([*rest, *group]) for sample in group})
        return SearchResult(causes or None) if len(causes) < len(self._all) else SearchResult(is_everywhere=True)

    def _fails(self, samples: Iterable[int]) -> bool | None:
        key = tuple(sorted(set(samples)))
        if key not in self._outcomes:
            self._outcomes[key] = self._run(list(key))
        return self._outcomes[key]

    def _without(self, samples: list[int]) -> list[int]:
        return sorted(set(self._all) - set(samples))

    def _is_needed(self, samples: list[int]) -> bool:
        return self._fails(self._without(samples)) is False

    def _failing_alone(self, pool: list[int]) -> list[int]:
        """Return the samples that fail by themselves, by halving a pool that is taken to fail."""
        if len(pool) == 1:
            return pool if self._fails(pool) else []
        left, right = pool[: len(pool) // 2], pool[len(pool) // 2 :]
        if not self._fails(left):
            return self._failing_alone(right)
        return self._failing_alone(left) + (self._failing_alone(right) if self._fails(right) else [])

    def _first_failing_prefix(self, pool: list[int], fixed: list[int]) -> int:
        """Return the index of the sample with which the start of `pool`, beside `fixed`, begins to fail."""
        ends = range(1, len(pool))
        return bisect.bisect_left(ends, True, key=lambda end: bool(self._fails(pool[:end] + fixed)))

    def _failing_group(self, pool: list[int]) -> list[int] | None:
        """Return one sample that fails, or a pair that fails together; None if it takes more."""
        index = self._first_failing_prefix(pool, [])
        last, earlier = pool[index], pool[:index]
        if self._fails([last]):
            return [last]
        if not earlier:
            return None
        first = earlier[self._first_failing_prefix(earlier, [last])]
        others = [sample for sample in pool if sample not in (first, last)]
        # An outlier needs a second sample to overflow a variance, but any one will do.
        partners = others[:: max(1, len(others) // 3)][:3]
        if not self._fails([first, last]):
            return [last] if self._is_needed([last]) and self._needs_no_other(last, pool) else None
        for sample in (last, first):
            if sum(bool(self._fails([sample, other])) for other in partners) > len(partners) / 2:
                return [sample]
        return [first, last]

    def _needs_no_other(self, sample: int, pool: list[int]) -> bool:
        """Return whether a sample fails with either half of the others, so that none of them is needed."""
        others = [other for other in pool if other != sample]
        return all(self._fails([sample, *others[start::2]]) for start in (0, 1))

    def _leave_one_out(self) -> SearchResult:
        """Where every small part fails, look for the one or two samples without which the whole does not."""
        if len(self._all) <= 2:
            return SearchResult(is_everywhere=True)
        # Small, scattered parts, so that leaving one out seldom makes another sample the only one of its class.
        parts = [self._all[start::_LEFT_OUT_PARTS] for start in range(min(len(self._all), _LEFT_OUT_PARTS))]
        needed = [part for part in parts if self._is_needed(part)]
        if not needed:
            return SearchResult(is_everywhere=True)
        while len(needed) <= 2 and any(len(part) > 1 for part in needed):
            halves = (half for part in needed for half in (part[::2], part[1::2]))
            needed = [half for half in halves if self._is_needed(half)]
        return SearchResult(sorted(part[0] for part in needed) if 0 < len(needed) <= 2 else None)
