"""Finds the samples without which a pass is healthy, with as few and as small replays as it can.

A sample is bad if a few healthy ones fail once it joins them. So BatchNorm has a batch to work on, and no test needs
the whole batch.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import OutOfMemoryError, Tensor

from surefoot._diagnosis import layout_of, rejects_a_value
from surefoot._diagnosis.batch_dim import Layout, infer_layout
from surefoot._diagnosis.sample_search import Selection, search_batch
from surefoot._dropping.suspects import Memory, Samples, nonfinite_near
from surefoot._failures import failures, ignoring_failures
from surefoot._replay import Observer, ReplayRefused, Replays
from surefoot._state.buffers import SavedBuffers
from surefoot._step import BAD_GRADIENT, Drop
from surefoot._tensors.scan import is_finite
from surefoot._tensors.trees import copy_batch, parse_batch

_HEALTHY_PAIRS_TRIED = 4
# More suspects than these are halved, since most may be healthy.
_TRIED_ONE_BY_ONE = 16
# Suspects are tried beside healthy samples until their sign has been right this often.
_RIGHT_UNTIL_TRUSTED = 3


class _Probe(Observer):
    """Notes what a forward pass spoils."""

    def __init__(self, buffers: SavedBuffers) -> None:
        self._buffers = buffers
        self.is_rejected = False
        self.buffer: str | None = None
        #: None until the forward pass is over.
        self.has_bad_loss: bool | None = None

    def observe_loss(self, loss: Tensor) -> bool:
        self.has_bad_loss = not is_finite(loss)
        self.buffer = next((name for name, _ in self._buffers.beyond_repair()), None)
        return self.buffer is None

    def observe_error(self, error: Exception) -> bool:
        self.is_rejected = rejects_a_value(error)
        return self.is_rejected


@dataclass(frozen=True)
class _Part(Selection):
    """Passes on whole the `constants`, which only happen to be as long as the batch, as a square mask may be."""

    constants: frozenset[str]

    def __call__(self, batch: Any) -> Any:
        if not self.constants:
            return super().__call__(batch)
        part, whole = super().__call__(batch), dict(parse_batch(batch).leaves())
        return copy_batch(part, lambda path, tensor: whole[path].clone() if path in self.constants else tensor)


class SampleSearch:
    """A search in one pass. The buffers must be as that pass found them. `loss` is the run's own, with its graph."""

    def __init__(
        self, replays: Replays, label: Hashable, buffers: SavedBuffers, memory: Memory, loss: Tensor | None = None
    ) -> None:
        self._replays, self._label, self._buffers, self._memory, self._loss = replays, label, buffers, memory, loss
        self._whole = replays.steps[label]
        self._batch = parse_batch(self._whole.inputs)
        self._outcomes: dict[tuple[tuple[int, ...], bool], bool | None] = {}
        self._healthy: list[int] = []
        self._harm = BAD_GRADIENT
        self._has_seen_bad_forward = False

    def suspected(self) -> Drop | None:
        """Try only the suspects, in a pass that may well be healthy."""
        if not (self._can_divide and (found := self._among_suspects(self._all))) or len(found) == len(self._all):
            return None
        self._try_a_part(self._without(found)[:2])
        return self._drop(found)

    def likely(self, *, is_forward: bool) -> Drop | None:
        """Search a pass that is known to fail, and leave it to the caller to see whether the rest still does."""
        if self._can_divide:
            found = self._among_suspects(self._all, one_is_bad=True) or self._among(self._all, not is_forward)
            if 0 < len(found) < len(self._all):
                self._try_a_part(self._without(found)[:2])
                return self._drop(found)
        return self.proven()

    def proven(self, dropped: Collection[int] = ()) -> Drop | None:
        """Return what else the pass must do without, if it fails without the samples that are `dropped` already."""
        found = list(dropped)
        if not (found or self._fails(None, backward=True)):
            return None
        searches: list[Callable[[list[int]], list[int]]] = [
            partial(self._among_suspects, one_is_bad=True),
            lambda pool: self._among(pool, backward=False) if self._has_seen_bad_forward else [],
            partial(self._among, backward=True),
        ]
        while self._can_divide and (kept := self._without(found)):
            if found and not (fails := self._outcome(kept)):
                if fails is None:
                    break
                return self._drop(found)
            if not searches:
                break
            more = searches.pop(0)(kept)
            # One suspect is taken on trust, but only if that ends the fault.
            if len(more) != 1 or self._outcome(self._without([*found, *more])) is False or self._joined_fails(more):
                found += more
        return self._by_any_means(found)

    def by_inputs(self) -> Drop | None:
        """Where other ranks' samples reach this one's loss, only a bad input shows whose they are. One replay."""
        found = sorted(set().union(*self._nonfinite_inputs().values()))
        kept = self._without(found) if found and self._can_divide else []
        if self._outcome(kept or None, weighs=False) is not False:
            return self._drop(found, runs=False)
        return self._drop(found) if kept else None

    def left_out(self) -> Drop:
        return self._drop([], runs=False)

    @cached_property
    def layout(self) -> Layout:
        guess = infer_layout(self._replays.model, self._batch)
        if guess.alternative is None:
            return guess.layout
        if (key := self._structure) not in self._memory.layouts:
            self._memory.layouts[key] = layout_of(self._replays, self._label, guess) == guess.layout
        return guess.layout if self._memory.layouts[key] else guess.alternative

    @cached_property
    def _structure(self) -> Hashable:
        return tuple((path, getattr(leaf, "ndim", None)) for path, leaf in self._batch.leaves())

    @property
    def _kind(self) -> Hashable:
        return self._structure, self.layout.size

    def _part(self, samples: list[int]) -> Selection:
        return _Part(self.layout, samples, self._memory.constants.get(self._kind, frozenset()))

    def _try_a_part(self, samples: list[int]) -> None:
        """Once for each kind of batch, a replay shows whether it has a constant, and whether the step communicates."""
        if self._kind not in self._memory.constants:
            self._outcome(samples, backward=False)
            self._memory.constants.setdefault(self._kind, frozenset())

    def _look_for_constant(self, samples: list[int]) -> None:
        """Once for each kind of batch, see whether the step runs on a part if one entry is left whole."""
        constants, key = self._memory.constants, self._kind
        paths = sorted(self._samples.stacked, key=lambda path: self._samples.stacked[path].numel())[:-1]
        for path in (
            path for path in paths if self._samples.stacked[path].is_floating_point() or self._is_square(path)
        ):
            constants[key] = frozenset([path])
            with ignoring_failures():
                self._fails(samples, backward=False)
                return
        constants[key] = frozenset()

    def _is_square(self, path: str) -> bool:
        return self._samples.stacked[path].shape == (self.layout.size,) * 2

    @cached_property
    def _all(self) -> list[int]:
        return list(range(self.layout.size))

    @cached_property
    def _can_divide(self) -> bool:
        return self.layout.size > 1 and not self.layout.may_index_samples(self._batch)

    @cached_property
    def _samples(self) -> Samples:
        return Samples(self._whole.inputs, self.layout)

    @cached_property
    def _near_loss(self) -> set[int]:
        if self._loss is None:
            return set()
        return nonfinite_near(self._loss, self.layout.size, with_gradients=not self._replays.is_sharded)

    def _without(self, samples: Iterable[int]) -> list[int]:
        return sorted(set(self._all).difference(samples))

    def _drop(self, samples: Iterable[int], *, runs: bool = True) -> Drop:
        samples = sorted(samples)
        rest = self._whole.part(self._part(self._without(samples))) if runs else None
        return Drop(harm=self._harm, whole=self._whole, layout=self.layout, samples=samples, rest=rest)

    def _nonfinite_inputs(self) -> dict[tuple[str, bool], set[int]]:
        entries = self._samples.nonfinite.items()
        return {key: rows for key, rows in entries if len(rows) < len(self._all) and self._memory.inputs.get(key, True)}

    def _among_suspects(self, pool: list[int], *, one_is_bad: bool = False) -> list[int]:
        inputs, memory = self._nonfinite_inputs(), self._memory
        known = memory.known_among(self._samples)
        seen = self._near_loss
        suspects = known.union(seen, *inputs.values()).intersection(pool)
        trusted = seen if memory.right_near_loss >= _RIGHT_UNTIL_TRUSTED else known & seen
        sure = trusted.union(*(rows for key, rows in inputs.items() if memory.inputs.get(key))) & suspects
        if one_is_bad and len(suspects) == 1 and suspects != seen - known.union(*inputs.values()):
            return sorted(suspects)
        doubtful = sorted(suspects - sure)
        if doubtful and self._find_healthy([sample for sample in pool if sample not in suspects]):
            is_few = len(doubtful) <= _TRIED_ONE_BY_ONE
            sure.update([s for s in doubtful if self._joined_fails([s])] if is_few else self._halve(doubtful, True))
            memory.right_near_loss += (1 if seen.intersection(pool) <= sure else -math.inf) if seen else 0
            memory.inputs |= {key: rows.intersection(pool) <= sure for key, rows in inputs.items()}
        return sorted(sure)

    def _among(self, pool: list[int], backward: bool) -> list[int]:
        if not self._find_healthy(pool):
            return []
        return self._halve([sample for sample in pool if sample not in self._healthy], backward)

    def _halve(self, pool: list[int], backward: bool) -> list[int]:
        """Return the bad samples of a pool that is taken to hold one."""
        if len(pool) <= 1:
            return pool if pool and self._joined_fails(pool) else []
        left, right = pool[: len(pool) // 2], pool[len(pool) // 2 :]
        if not self._joined_fails(left, backward=backward or len(left) == 1):
            return self._halve(right, backward)
        is_both = self._joined_fails(right, backward=backward or len(right) == 1)
        return self._halve(left, backward) + (self._halve(right, backward) if is_both else [])

    def _find_healthy(self, pool: list[int]) -> bool:
        if not self._healthy and pool:
            starts = range(0, max(len(pool) - 1, 1), math.ceil(len(pool) / _HEALTHY_PAIRS_TRIED))
            pairs = (pool[start : start + 2] for start in starts)
            self._healthy = next((pair for pair in pairs if self._outcome(pair) is False), [])
        return bool(self._healthy)

    def _joined_fails(self, samples: list[int], *, backward: bool = True) -> bool:
        is_possible = self._find_healthy(self._without(samples))
        return is_possible and bool(self._outcome(sorted({*samples, *self._healthy}), backward=backward))

    def _by_any_means(self, found: list[int]) -> Drop:
        """Also find samples that fail only together, and those of a step that needs its batch at full size."""
        named = None
        if self.layout.size > 1:
            named = search_batch(self.layout, self._batch, self._selection_fails, found, uses_rng=False).samples
        runs = bool(named) and self._can_divide and self._outcome(self._without(named or ())) is False
        return self._drop(named or ([0] if self.layout.size == 1 else []), runs=runs)

    def _selection_fails(self, selection: Selection) -> bool:
        return self._fails(selection.samples, backward=True)

    def _outcome(self, samples: list[int] | None, *, backward: bool = True, weighs: bool = True) -> bool | None:
        """Return whether the pass fails on these samples, or None if it cannot run on them."""
        if (key := (tuple(samples or ()), backward)) not in self._outcomes:
            try:
                self._outcomes[key] = self._fails(samples, backward=backward, weighs=weighs)
                if samples and len(samples) > 1:
                    self._memory.constants.setdefault(self._kind, frozenset())
            except (ReplayRefused, OutOfMemoryError):
                raise
            except failures():
                is_new = self._kind not in self._memory.constants
                if samples and len(samples) > 1 and is_new and not self._replays.is_in_step:
                    self._look_for_constant(samples)
                    return self._outcome(samples, backward=backward, weighs=weighs)
                self._outcomes[key] = None
        return self._outcomes[key]

    def _fails(self, samples: list[int] | None, *, backward: bool, weighs: bool = True) -> bool:
        """Without `backward`, a loss that is not finite counts as a failure, although its gradient may be finite."""
        # A mean over fewer samples gives each a larger gradient, which could overflow where the step's does not.
        scale = len(samples) / self.layout.size if samples and weighs else 1.0
        selection, probe = samples and self._part(samples), _Probe(self._buffers)
        try:
            outcome = self._replays.run(
                self._label, inputs=selection, backward=backward, loss_scale=scale, observer=probe
            )
            is_bad = not math.isfinite(outcome.grad_norm) if backward else probe.has_bad_loss
        except RuntimeError as error:
            if probe.has_bad_loss is None or "use_reentrant" not in str(error):
                raise
            is_bad = probe.has_bad_loss  # such a checkpoint allows no backward pass that DDP does not see
        self._has_seen_bad_forward |= bool(probe.has_bad_loss or probe.buffer or probe.is_rejected)
        if probe.buffer:
            self._harm = f"the buffer {probe.buffer} is not finite"
        return bool(is_bad or probe.buffer or probe.is_rejected)
