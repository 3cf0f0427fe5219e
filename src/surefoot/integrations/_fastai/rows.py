"""Says which rows a fastai loader has put in each batch. To torch's iterator that loader is a stream of batches."""

import mmap
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fastai.torch_core import to_device

from surefoot._compat.dataloader import LOADER_PATCHES
from surefoot._compat.fastai import LoaderIterator, is_fastais, rows_in_batch
from surefoot._data import RowTracker
from surefoot._patching import wrap
from surefoot._state.class_names import named

_OF_AN_EPOCH = ("it", "fake_l")
#: Set once a transform has skipped an item, which moves all later rows. Forked workers share it.
_has_skipped = mmap.mmap(-1, 1)


def note_skipped_item(init: Callable[..., None], *args: Any) -> None:
    _has_skipped[0] = True
    init(*args)


def _may_have_skipped(loader: Any) -> bool:
    has_workers = getattr(getattr(loader, "fake_l", None), "num_workers", 0) > 0
    method = multiprocessing.get_start_method(allow_none=True)
    return bool(_has_skipped[0]) or (has_workers and method != "fork")


class TrainingSet:
    """A loader's dataset, read through its transforms."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getstate__(self) -> dict[str, Any]:
        """Rows are read again from a copy, for which the running epoch's iterators are of no use."""
        loader = object.__new__(type(self._loader))
        vars(loader).update({name: value for name, value in vars(self._loader).items() if name not in _OF_AN_EPOCH})
        return {"_loader": loader}

    def __len__(self) -> int:
        return self._loader.n

    def __getitem__(self, index: int) -> Any:
        return self._loader.do_item(index)

    def collate(self, items: list[Any]) -> Any:
        loader = self._loader
        batch = loader.do_batch(items)
        return loader.after_batch(batch if loader.device is None else to_device(batch, loader.device))


@contextmanager
def own_batches_ignored() -> Iterator[None]:
    """Keep torch's account of those loaders from the listeners, which would take a batch's number for its row."""
    _has_skipped[0] = False
    with ExitStack() as stack:
        stack.callback(RowTracker().close)  # so that the log exists
        for listener in LOADER_PATCHES.listeners():
            stack.callback(wrap(listener, "batch_delivered", _unless_fastais))
        yield


def _unless_fastais(deliver: Callable[..., None], iterator: Any, *batch: Any) -> None:
    if not is_fastais(iterator):
        deliver(iterator, *batch)


class LearnerRows:
    """Tells the listeners of each training batch, as the loader has made it."""

    def __init__(self, tracker: RowTracker) -> None:
        self._tracker = tracker
        self._loader: Any = None
        self._iterator: LoaderIterator | None = None

    def note(self, loader: Any, number: int, batch: Any) -> None:
        if _may_have_skipped(loader) or (indices := rows_in_batch(loader, number)) is None:
            return
        if loader is not self._loader:
            dataset = named(TrainingSet, type(loader.dataset).__name__)(loader)
            self._loader, self._iterator = loader, LoaderIterator(dataset, dataset.collate)
            self._tracker.name_datasets({"learn.dls.train_ds": dataset})
        for listener in LOADER_PATCHES.listeners():
            listener.batch_delivered(self._iterator, number, indices, batch)
