"""Splits a tree into its tensors and a JSON description of the rest. `decoding` is the inverse."""

import dataclasses
import io
import math
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from surefoot._tensors.trees import children, join, leaves
from surefoot._tensors.unwrapped import is_ordinary


class Encoder:
    """Gathers in `tensors`, by dotted path and without copying them, the tensors of what it encodes."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        # Each tensor is held beside its node, so that no other can be given its id.
        self._seen: dict[int, tuple[torch.Tensor, Any]] = {}

    def encode(self, value: Any, path: str = "") -> Any:
        """Return a plain value as it is, and anything else as a node with a "type"."""
        if isinstance(value, torch.Tensor):
            if id(value) not in self._seen:
                self._seen[id(value)] = value, self._tensor(value, path)
            return self._seen[id(value)][1]
        if isinstance(value, (np.ndarray, np.generic)):
            return self._array(value, path)
        if isinstance(value, (bytes, bytearray)):
            return {"type": "bytes", "key": self._keep_bytes(value, path)}
        return self._container(value, path) or _scalar(value)

    def _container(self, value: Any, path: str) -> dict[str, Any] | None:
        name = type(value).__name__
        if isinstance(value, Mapping):
            items = [[self.encode(k, path), self.encode(v, join(path, k))] for k, v in value.items()]
            kind = {"type": "dict"} if type(value) is dict else {"type": "mapping", "name": name}
            return {**kind, "items": items}
        if isinstance(value, (set, frozenset)):
            return {"type": "set", "items": self._items(value, path)}
        if isinstance(value, (slice, range)):
            return {"type": name, "items": self._items((value.start, value.stop, value.step), path)}
        if isinstance(value, (PackedSequence, torch.Size)):
            return {"type": "size" if name == "Size" else "packed", "items": self._items(value, path)}
        if (fields := _fields(value)) is not None:
            nodes = {key: self.encode(child, join(path, key)) for key, child in fields.items()}
            return {
                "type": "namedtuple" if isinstance(value, tuple) else "object",
                "name": name,
                "fields": nodes,
            }
        if children(value) is not None:
            return {
                "type": "tuple" if isinstance(value, tuple) else "list",
                "items": self._items(value, path),
            }
        return None

    def _items(self, values: Iterable[Any], path: str) -> list[Any]:
        return [self.encode(value, join(path, index)) for index, value in enumerate(values)]

    def _tensor(self, tensor: torch.Tensor, path: str) -> dict[str, Any]:
        if tensor.is_nested:
            items = self._items(tensor.detach().unbind(), path)
            return {"type": "nested", "jagged": tensor.layout == torch.jagged, "items": items}
        if not is_ordinary(tensor):
            return {"type": "missing", "name": type(tensor).__name__}
        data = tensor.detach()
        node: dict[str, Any]
        if data.layout != torch.strided:
            layout, items = str(data.layout), self._items(_sparse_parts(data), path)
            node = {"type": "sparse", "layout": layout, "shape": list(data.shape), "items": items}
        else:
            node = {"type": "tensor", "key": self._keep(data, path), "device": data.device.type}
            if data.is_complex():
                node["complex"] = True
            if not data.is_contiguous():  # kernels, and so roundings, depend on the memory format
                strides = torch.empty_like(data, device="meta").stride()
                node["order"] = sorted(range(data.dim()), key=lambda dim: -strides[dim])
        return {**node, "requires_grad": tensor.requires_grad}

    def _array(self, value: np.ndarray | np.generic, path: str) -> dict[str, Any]:
        if value.dtype.hasobject:
            return {
                "type": "object_array",
                "shape": list(value.shape),
                "items": self._items(value.flat, path),
            }
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        key = self._keep_bytes(file.getbuffer(), path)
        return {"type": "array", "key": key, "scalar": isinstance(value, np.generic)}

    def _keep_bytes(self, data: bytes | bytearray | memoryview, path: str) -> str:
        return self._keep(torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)), path)

    def _keep(self, tensor: torch.Tensor, path: str) -> str:
        key = ascii(path)[1:-1] or "value"
        if key in self.tensors or key == "__metadata__":  # safetensors reserves that name
            return self._keep(tensor, f"{key}#{len(self.tensors)}")
        self.tensors[key] = tensor
        return key


def _fields(value: Any) -> dict[str, Any] | None:
    """Return the attributes of a named tuple, a dataclass, a namespace or another object that holds data."""
    if isinstance(value, tuple):
        return dict(children(value) or ()) if hasattr(value, "_fields") else None
    if callable(value):
        return None
    attributes = {key: child for key, child in getattr(value, "__dict__", {}).items() if key.isidentifier()}
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return dict(children(value) or ()) | attributes
    if not attributes or children(value) is not None:
        return None
    holds_data = any(isinstance(leaf, (torch.Tensor, np.ndarray)) for _, leaf in leaves(attributes))
    return attributes if holds_data else None


def _scalar(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "text": str(value)}
    if value is None or isinstance(value, (int, float, str)):
        return value
    for kind, name in (
        (complex, "complex"),
        (PurePath, "path"),
        (torch.dtype, "dtype"),
        (torch.device, "device"),
    ):
        if isinstance(value, kind):
            return {"type": name, "text": str(value)}
    return {"type": "missing", "name": type(value).__name__}


def _sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
        return tensor.indices(), tensor.values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
