"""Rebuilds what `encoding` took apart. A file picks among the types listed here, and can name no other."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from surefoot._incidents import standins

_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}
_COMPRESSED = {str(x): x for x in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "path": Path,
    "dtype": _DTYPES.__getitem__,
}
_FROM_ITEMS: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "size": torch.Size,
    "slice": lambda items: slice(*items),
    "range": lambda items: range(*items),
    "packed": lambda items: PackedSequence(*items),
}


class Decoder:
    """Rebuilds trees from `tensors`. Those that were on an accelerator go to `device`."""

    def __init__(self, tensors: dict[str, torch.Tensor], device: torch.device) -> None:
        self._tensors = tensors
        self._device = device
        self._built: dict[str, torch.Tensor] = {}

    def decode(self, node: Any) -> Any:
        """Return the value that a node describes."""
        if not isinstance(node, dict):
            return node
        match kind := node["type"]:
            case "tensor":
                return self._tensor(node)
            case "sparse":
                return self._sparse(node).requires_grad_(node["requires_grad"])
            case "nested":
                layout = torch.jagged if node["jagged"] else torch.strided
                return torch.nested.nested_tensor(self._items(node), layout=layout)
            case "array":
                array = np.load(io.BytesIO(self._bytes(node)), allow_pickle=False)
                return array[()] if node["scalar"] else array
            case "object_array":
                return np.fromiter(self._items(node), dtype=object).reshape(node["shape"])
            case "bytes":
                return self._bytes(node)
            case "dict" | "mapping":
                items = {self.decode(key): self.decode(child) for key, child in node["items"]}
                return items if kind == "dict" else standins.mapping(node["name"], items)
            case "namedtuple" | "object":
                build = standins.instance if kind == "object" else standins.named_tuple
                return build(node["name"], {key: self.decode(child) for key, child in node["fields"].items()})
            case "device":
                return self._place(node["text"])
            case "missing":
                return standins.missing(node["name"])
        if kind in _FROM_TEXT:
            return _FROM_TEXT[kind](node["text"])
        if kind in _FROM_ITEMS:
            return _FROM_ITEMS[kind](self._items(node))
        raise ValueError(f"unknown type of value {kind!r:.40}")

    def _items(self, node: dict[str, Any]) -> list[Any]:
        return [self.decode(child) for child in node["items"]]

    def _bytes(self, node: dict[str, Any]) -> bytes:
        return self._tensors[node["key"]].numpy().tobytes()

    def _place(self, device: str) -> torch.device:
        return torch.device("cpu") if device == "cpu" else self._device

    def _tensor(self, node: dict[str, Any]) -> torch.Tensor:
        if node["key"] not in self._built:
            data = self._tensors[node["key"]]
            if node.get("complex"):
                data = torch.view_as_complex(data.clone())
            # Always a copy, as `data` maps a file that a live run may delete.
            order, device = node.get("order", list(range(data.dim()))), self._place(node["device"])
            tensor = torch.empty_permuted(data.shape, order, dtype=data.dtype, device=device).copy_(data)
            self._built[node["key"]] = tensor.requires_grad_(node["requires_grad"])
        return self._built[node["key"]]

    def _sparse(self, node: dict[str, Any]) -> torch.Tensor:
        # Unchecked, the indices of a damaged file would reach outside the tensor's memory.
        if node["layout"] == str(torch.sparse_coo):
            indices, values = self._items(node)
            return torch.sparse_coo_tensor(indices, values, node["shape"], check_invariants=True).coalesce()
        compressed, plain, values = self._items(node)
        layout = _COMPRESSED[node["layout"]]
        return torch.sparse_compressed_tensor(
            compressed,
            plain,
            values,
            node["shape"],
            layout=layout,
            device=values.device,
            check_invariants=True,
        )
