"""Finds the loader whose batch a step has trained on, and where each of the step's inputs was in that batch."""

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from surefoot._compat.dataloader import LOADER_INDICES, LOADER_PATCHES, LoaderParts, loader_parts, sampled_rows
from surefoot._compat.dispatch import is_dense
from surefoot._data.matching import is_copy
from surefoot._failures import ignoring_failures
from surefoot._patching import own_calls
from surefoot._tensors.mapped import is_mapped
from surefoot._tensors.trees import parse_batch

# Frameworks fetch a few batches ahead.
_RECENT_BATCHES = 8


class Feed(NamedTuple):
    """One batch of a loader, and the step that used it."""

    parts: LoaderParts
    #: The rows that the loader draws from, if those are only some of the dataset's.
    rows: Any
    #: What the sampler gave for this batch.
    index: Any
    #: The batch's tensors by their paths.
    tensors: dict[str, Tensor]
    #: For each of the step's inputs that is one of them, its path in the batch.
    sources: dict[str, str]

    @property
    def size(self) -> int | None:
        return len(self.index) if isinstance(self.index, list) else None


class Feeds:
    def __init__(self) -> None:
        self._recent: deque[Feed] = deque(maxlen=_RECENT_BATCHES)
        if LOADER_INDICES:
            LOADER_PATCHES.subscribe(self)

    def batch_delivered(self, iterator: Any, number: int, index: Any, batch: Any) -> None:
        if not own_calls.depth:
            with ignoring_failures():  # a batch that cannot be read is not noted
                tensors = {path: t.clone() if is_mapped(t) else t for path, t in tensors_of(batch).items()}
                self._recent.append(Feed(loader_parts(iterator), sampled_rows(iterator), index, tensors, {}))

    def find(self, inputs: Any) -> Feed | None:
        """Return the recent batch that has the most of these inputs."""
        tensors = tensors_of(inputs)
        feeds = [feed._replace(sources=_sources(tensors, feed.tensors)) for feed in reversed(self._recent)]
        best = max(feeds, key=lambda feed: len(feed.sources), default=None)
        # A mask may be the same in the batches of every loader.
        is_proven = best and any((tensors[path] != tensors[path].flatten()[0]).any() for path in best.sources)
        return best if is_proven else None


def tensors_of(batch: Any) -> dict[str, Tensor]:
    leaves = parse_batch(batch).leaves()
    return {path: leaf for path, leaf in leaves if isinstance(leaf, Tensor) and is_dense(leaf) and leaf.numel()}


def _sources(inputs: dict[str, Tensor], batch: dict[str, Tensor]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for path, tensor in inputs.items():
        equal = [name for name, fetched in batch.items() if is_copy(tensor, fetched)]
        # Labels may equal the input ids in this batch, and not in the next.
        if (
            equal := [name for name in equal if name == path]
            or [n for n in equal if n not in sources.values()]
            or equal
        ):
            sources[path] = equal[0]
    return sources
