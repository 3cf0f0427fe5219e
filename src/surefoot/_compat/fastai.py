"""The private API of fastai. Nothing here imports it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function

#: The methods of a loader that decide which rows a batch has.
_BATCHING = ("sample", "create_batches", "chunkify")


def rows_in_batch(loader: Any, number: int) -> list[Any] | None:
    """Return the indices that a batch of this epoch has, unless an item has been skipped. None if not known."""
    indices, size = vars(loader).get("_DataLoader__idxs"), getattr(loader, "bs", None)
    are_usual = all(getattr(getattr(loader, name, None), "__module__", "") == "fastai.data.load" for name in _BATCHING)
    if not (are_usual and size and loader.indexed and hasattr(indices, "__len__")):
        return None
    return list(indices[number * size : (number + 1) * size])


def is_fastais(iterator: Any) -> bool:
    """Return whether one of torch's iterators serves a fastai loader."""
    return type(iterator._dataset).__module__ == "fastai.data.load"


def through_function_modes(function: Callable[..., Any], *args: Any) -> Any:
    """Call one of the few functions of torch that no `TorchFunctionMode` is shown."""
    is_seen = torch._C._is_torch_function_mode_enabled() and not torch.compiler.is_compiling()
    return handle_torch_function(function, (), *args) if is_seen else function(*args)


class LoaderIterator:
    """Has the attributes of a torch `DataLoader`'s iterator that `loader_parts` reads."""

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self._auto_collation, self._index_sampler, self._num_workers = True, None, 0
