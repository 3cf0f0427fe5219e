"""The batches that DataLoaders have lately delivered, each with its indices."""

import operator
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from surefoot._compat.attributes import tensor_versions
from surefoot._compat.dataloader import LOADER_PATCHES, LoaderParts, loader_parts
from surefoot._data.collation import keeps_order
from surefoot._data.rereading import Rereader
from surefoot._failures import ignoring_failures
from surefoot._tensors.mapped import is_mapped
from surefoot._tensors.trees import parse_batch

_MAX_FETCHES = 256
# A batch that was copied to a device is recognised by its values, so the latest ones are kept alive. Frameworks
# fetch one batch ahead, and the Hugging Face Trainer a whole accumulation window.
_MIN_KEPT, _MAX_KEPT_BYTES = 2, 64 * 2**20
# Workers deliver tensors in shared memory, which is scarce and costs a file descriptor each. Small ones are kept
# as copies, and large ones only until the next batch, as the loop's own variable would.
_MAX_COPIED_BYTES = 2**20


class Fetch:
    """One delivered batch. Its tensors are held weakly, but for those in `kept`."""

    def __init__(self, source: "Source", number: int, index: Any, entries: dict[str, Any]) -> None:
        self.source, self.number, self._index = source, number, index
        tensors = {path: entry for path, entry in entries.items() if isinstance(entry, Tensor)}
        self._tensors = {path: weakref.ref(tensor) for path, tensor in tensors.items()}
        self._versions = dict(zip(tensors, tensor_versions(list(tensors.values())), strict=True))
        self.kept: dict[str, Any] = {}
        self.nbytes = 0
        #: Tensors that are too large to copy out of shared memory.
        self.shared: list[Tensor] = []
        for path, entry in entries.items():
            if path in tensors:
                self._keep_tensor(path, entry)
            elif isinstance(entry, (str, list, tuple)) and isinstance(next(iter(entry), None), str):
                self.kept[path] = entry
                self.nbytes += len(entry) * len(entry[0])
            elif type(entry) is int and not source.batched:  # perhaps the id of a lone item
                self.kept[path] = entry

    def _keep_tensor(self, path: str, tensor: Tensor) -> None:
        if not tensor.is_cpu or tensor.requires_grad or tensor.is_nested or tensor.layout != torch.strided:
            return  # it would hold on to an accelerator's memory or a graph, or cannot be compared
        if self.source.has_workers and tensor.is_shared():
            if tensor.nbytes > _MAX_COPIED_BYTES:
                self.shared.append(tensor)
                return
            tensor = tensor.clone()
        elif is_mapped(tensor):
            if tensor.nbytes > _MAX_KEPT_BYTES:
                return
            tensor = tensor.clone()
        self.kept[path] = tensor
        self.nbytes += tensor.nbytes

    def tensors(self, paths: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Return by path the tensors that are still as they were delivered."""
        found = {}
        for path in self._tensors if paths is None else paths:
            tensor, kept, version = self._tensors[path](), self.kept.get(path), self._versions[path]
            if tensor is not None and tensor_versions([tensor]) == [version]:
                found[path] = tensor
            elif kept is not None and kept is not tensor:
                found[path] = kept
        return found

    def edited(self) -> list[Tensor]:
        """Return the tensors that have been written in place since."""
        pairs = ((reference(), self._versions[path]) for path, reference in self._tensors.items())
        return [tensor for tensor, version in pairs if tensor is not None and tensor_versions([tensor]) != [version]]

    @property
    def indices(self) -> list[int] | None:
        """The dataset indices in the sampler's order. None for a stream, or for keys that are not integers."""
        try:
            return None if self.source.streams else list(map(operator.index, self.keys))
        except TypeError:
            return None

    @property
    def is_one_row(self) -> bool:
        """Whether the batch is known to be a single item of the dataset, however its tensors are laid out."""
        return self.source.keeps_order and len(self.keys) == 1

    @property
    def is_stacked(self) -> bool:
        """Whether its rows are known to lie in order along the first dimension of its tensors."""
        return self.source.keeps_order and self.source.batched and len(self.keys) > 1

    @property
    def keys(self) -> Any:
        """What the sampler gave, one for each row. For a stream they are all None."""
        is_several = self.source.batched or isinstance(self._index, list) or getattr(self._index, "ndim", 0) > 0
        return () if self._index is None and self.source.batched else self._index if is_several else [self._index]


class Source:
    """One iterator of a DataLoader. It is held weakly, so that the user can free the dataset."""

    def __init__(self, iterator: Any) -> None:
        self.rereader = rereader = Rereader()
        self.iterator = weakref.ref(iterator, lambda _: rereader.forget())
        parts = loader_parts(iterator)
        self.streams, self.batched, self.keeps_order = parts.streams, parts.batched, keeps_order(parts)
        self.has_workers = parts.workers > 0

    @property
    def parts(self) -> LoaderParts | None:
        iterator = self.iterator()
        return None if iterator is None else loader_parts(iterator)


class Follower(Protocol):
    def source_opened(self, source: Source) -> None: ...


class _Recent:
    """One source's latest fetches."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.fetches: deque[Fetch] = deque(maxlen=_MAX_FETCHES)
        self._kept: deque[Fetch] = deque()
        self._kept_bytes = 0

    def add(self, number: int, index: Any, batch: Any) -> None:
        fetch = Fetch(self.source, number, index, dict(parse_batch(batch).leaves()))
        if number == 0:  # persistent workers keep their iterator, and the dataset may change between epochs
            self.source.rereader.forget()
        if self.fetches:
            self.fetches[-1].shared.clear()
        self.fetches.append(fetch)
        self._kept.append(fetch)
        self._kept_bytes += fetch.nbytes
        while len(self._kept) > (_MIN_KEPT if self._kept_bytes > _MAX_KEPT_BYTES else _MAX_FETCHES):
            oldest = self._kept.popleft()
            oldest.kept = {}
            self._kept_bytes -= oldest.nbytes


class FetchLog:
    """Notes the batches of every DataLoader in the process, for as long as it is referred to."""

    def __init__(self) -> None:
        # Apart for each iterator, so that an evaluation does not push out a prefetched training batch.
        self._recent: dict[weakref.ref[Any], _Recent] = {}
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        LOADER_PATCHES.subscribe(self)

    def __iter__(self) -> Iterator[Fetch]:
        return (fetch for recent in list(self._recent.values()) for fetch in list(recent.fetches))

    def batch_delivered(self, iterator: Any, number: int, index: Any, batch: Any) -> None:
        for key in [key for key in self._recent if key() is None]:
            del self._recent[key]
        with ignoring_failures():  # a batch that cannot be read is not noted, and its rows are unknown
            if (key := weakref.ref(iterator)) not in self._recent:
                self._recent[key] = _Recent(Source(iterator))
                for follower in list(self.followers):
                    follower.source_opened(self._recent[key].source)
            self._recent[key].add(number, index, batch)
