"""Moves the sharded tensors of a state to and from disk with `torch.distributed.checkpoint`."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot._tensors.layouts import dtype_name, local
from surefoot._tensors.trees import map_leaves, map_tensors

# What stands in the state for a tensor that is in the checkpoint: "@shard KEY DTYPE PARAMETER".
_MARK = "@shard "
# The classes of a checkpoint's index. Torch reads it with plain pickle, which could run code.
_INDEX_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}


def split_off(state: dict[str, Any], folder: Path, group: Any) -> dict[str, Any]:
    """Write the tensors that are sharded like a parameter, and return the state with marks in their place."""
    # The first name of each layout: the model's parameters come before those that only an optimizer holds.
    like = {_layout(p): name for name, p in reversed(state["parameters"].items()) if local(p) is not p}
    if not like:
        return state
    import torch.distributed.checkpoint as dcp

    sharded: dict[str, Tensor] = {}

    def mark(tensor: Tensor) -> Any:
        if local(tensor) is tensor or _layout(tensor) not in like:
            return tensor
        key = str(len(sharded))
        sharded[key] = tensor.detach()
        return f"{_MARK}{key} {dtype_name(tensor.dtype)} {like[_layout(tensor)]}"

    marked = map_tensors(mark, state)
    try:
        dcp.save(sharded, checkpoint_id=folder, process_group=group)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]  # not an Exception
        raise OSError(_first_failure(error)) from error
    return marked


def fill_in(state: dict[str, Any], parameters: dict[str, Tensor], folder: Path, group: Any) -> dict[str, Any]:
    """The inverse of `split_off`, giving this rank's shards as plain tensors."""
    sharded: dict[str, Tensor] = {}

    def allocate(leaf: Any) -> Any:
        if not (isinstance(leaf, str) and leaf.startswith(_MARK)):
            return leaf
        key, dtype, name = leaf.removeprefix(_MARK).split(" ", 2)
        if name not in parameters:
            raise ValueError(f"{folder} is of another model, which has a parameter {name}")
        sharded[key] = torch.empty_like(parameters[name], dtype=getattr(torch, dtype), device="cpu")
        return local(sharded[key])

    filled = map_leaves(allocate, state)
    if sharded:
        _load(sharded, folder, group)
    return filled


def _load(sharded: dict[str, Tensor], folder: Path, group: Any) -> None:
    import torch.distributed.checkpoint as dcp

    class Reader(dcp.FileSystemReader):  # type: ignore[name-defined, misc]
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            with (folder / ".metadata").open("rb") as file:
                return _IndexUnpickler(file).load()

    try:
        dcp.load(sharded, storage_reader=Reader(folder), process_group=group)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise ValueError(f"{folder} cannot be read: {_first_failure(error)}") from error


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _INDEX_CLASSES.get(module, ()):
            raise ValueError(f"its index names {module}.{name}, which a checkpoint's index never does")
        return super().find_class(module, name)


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.device_mesh, tensor.placements


def _first_failure(error: Any) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(cause)
