"""Reads rows of a dataset again, from a copy, so that the run's own dataset and RNG state stay as they are."""

import copy
import io
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot._compat.dataloader import LoaderParts
from surefoot._replay.draws import drawing_from
from surefoot._state.rng import RNGState

# Beyond these sizes a thing is the data itself, and not the state of whatever reads it.
_MAX_COPIED_ITEMS, _MAX_COPIED_BYTES = 2000, 16 * 2**20
_IMMUTABLE_PACKAGES = ("pyarrow", "datasets.table")


class Rereader:
    """Keeps one copy of a loader's dataset and collate function for an epoch, since copying a tokenizer is slow."""

    def __init__(self) -> None:
        self._copy: LoaderParts | None = None
        #: Whether the latest batch that was made again had each of its rows in its own place.
        self.was_in_order = False

    def forget(self) -> None:
        self._copy = None

    @contextmanager
    def reading(self, parts: LoaderParts) -> Iterator[LoaderParts]:
        """Yield the copy, and then restore the RNG state. Raises if the parts hold an open file or a lock."""
        with drawing_from(RNGState.capture()):
            if self._copy is None and type(parts.dataset) in (list, tuple):  # reading a list changes nothing
                self._copy = _copy(parts._replace(dataset=None))._replace(dataset=parts.dataset)
            self._copy = self._copy or _copy(parts)
            yield self._copy


def read_rows(parts: LoaderParts, indices: Sequence[int]) -> Any:
    """Return what the loader would pass to its collate function."""
    if not parts.batched:
        return parts.dataset[list(indices)]
    if read_many := getattr(parts.dataset, "__getitems__", None):
        return read_many(list(indices))
    return [parts.dataset[index] for index in indices]


def _copy(value: Any) -> Any:
    """A deep copy that shares the bulk of the data. Unlike `deepcopy`, pickle lets one choose for each object."""
    substitutes: dict[int, tuple[Any, Any]] = {}

    class Writer(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if id(part) not in substitutes:
                if (substitute := _substitute(part)) is None:
                    return None
                substitutes[id(part)] = part, substitute
            return id(part)

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return substitutes[key][1]

    file = io.BytesIO()
    Writer(file).dump(value)
    return Reader(io.BytesIO(file.getvalue())).load()


def _substitute(part: Any) -> Any:
    """Return what stands for `part` in the copy, or None to have it pickled."""
    if isinstance(part, (type, FunctionType, ModuleType)) or type(part).__module__.startswith(_IMMUTABLE_PACKAGES):
        return part
    if isinstance(part, BuiltinFunctionType) and isinstance(part.__self__, (ModuleType, type(None))):
        return part
    if isinstance(part, torch.Generator):
        return part.clone_state()
    if isinstance(part, Tensor):
        return part.detach().clone() if part.numel() * part.element_size() <= _MAX_COPIED_BYTES else part
    if isinstance(part, np.ndarray):
        if part.nbytes <= _MAX_COPIED_BYTES:
            return part.copy()
        view = part.view()
        view.flags.writeable = False
        return view
    return copy.copy(part) if isinstance(part, (list, tuple, dict, set)) and len(part) > _MAX_COPIED_ITEMS else None
