"""A tree of values in one safetensors file, whose metadata describes all that is not a tensor."""

import dataclasses
import io
import json
import math
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn.utils.rnn import PackedSequence

from surefoot._errors import IncidentError
from surefoot._incidents.folders import flush
from surefoot._state.modules import is_ordinary
from surefoot._tensors.transfers import to_host
from surefoot._tensors.trees import children, join, map_tensors, parse_batch

_HEADER_BYTES_PER_TENSOR = 128
_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}
_COMPRESSED = {str(x): x for x in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)}
_AS_TEXT = {"float": float, "complex": complex, "path": PurePath, "dtype": torch.dtype, "device": torch.device}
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


class Archive:
    """A tree that is ready to be written. Its tensors are not copied until then."""

    def __init__(self, tree: Any) -> None:
        encoder = _Encoder()
        self._metadata = {"tree": json.dumps(encoder.encode(tree), allow_nan=False, separators=(",", ":"))}
        self._tensors = encoder.tensors

    @property
    def nbytes(self) -> int:
        """The size of the file, slightly overestimated."""
        entries = (tensor.nbytes + len(key) + _HEADER_BYTES_PER_TENSOR for key, tensor in self._tensors.items())
        return len(json.dumps(self._metadata)) + _HEADER_BYTES_PER_TENSOR + sum(entries)

    def write(self, path: Path) -> None:
        """Write the file, or raise and leave none."""
        try:
            save_file(self._packed(), path, self._metadata)
            path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
            flush(path)
        except Exception:
            path.unlink(missing_ok=True)
            raise

    def _packed(self) -> dict[str, torch.Tensor]:
        """Return the tensors as safetensors takes them: real, contiguous and each in its own memory."""
        packed, storages = {}, set()
        for key, tensor in zip(self._tensors, to_host([t.detach() for t in self._tensors.values()]), strict=True):
            data = tensor.resolve_conj().resolve_neg().contiguous()
            if data.untyped_storage().data_ptr() in storages:
                data = data.clone()
            storages.add(data.untyped_storage().data_ptr())
            packed[key] = torch.view_as_real(data) if data.is_complex() else data
        return packed


def read_archive(path: Path, device: torch.device) -> Any:
    """Return the tree in a file, with the tensors that were on an accelerator on `device`."""
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            return _Decoder(tensors, device).decode(json.loads(file.metadata()["tree"]))
    except (OSError, torch.OutOfMemoryError) as error:
        raise IncidentError(f"Cannot read {path}: {error}") from error
    except Exception as error:
        raise IncidentError(f"Cannot open {path}: it is truncated or damaged ({error!r}).") from error


class _Encoder:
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
    attributes = {key: child for key, child in getattr(value, "__dict__", {}).items() if key.isidentifier()}
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return dict(children(value) or ()) | attributes
    if children(value) is not None or (parts := parse_batch(value).parts) is None:
        return None
    return {key: part.value for key, part in parts.items() if key.isidentifier()}


def _scalar(value: Any) -> Any:
    if value is None or isinstance(value, (int, str)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    for name, kind in _AS_TEXT.items():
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


class _Decoder:
    """Rebuilds trees, with what was on an accelerator on `device`. A file can name no type that is not listed here."""

    def __init__(self, tensors: dict[str, torch.Tensor], device: torch.device) -> None:
        self._tensors = tensors
        self._device = device
        self._built: dict[str, torch.Tensor] = {}

    def decode(self, node: Any) -> Any:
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
                return items if kind == "dict" else type(node["name"], (_Mapping,), {})(items)
            case "namedtuple":
                base = namedtuple("Stored", list(node["fields"]), rename=True)  # type: ignore[misc]
                return type(node["name"], (base, _Container), {})(*self._fields(node).values())
            case "object":
                fields = self._fields(node)
                return dataclasses.make_dataclass(node["name"], fields, bases=(_Object,), eq=False)(**fields)
            case "device":
                return self._place(node["text"])
            case "missing":
                return type(node["name"], (_Placeholder,), {})()
        if kind in _FROM_TEXT:
            return _FROM_TEXT[kind](node["text"])
        if kind in _FROM_ITEMS:
            return _FROM_ITEMS[kind](self._items(node))
        raise ValueError(f"unknown type of value {kind!r:.40}")

    def _items(self, node: dict[str, Any]) -> list[Any]:
        return [self.decode(child) for child in node["items"]]

    def _fields(self, node: dict[str, Any]) -> dict[str, Any]:
        return {key: self.decode(child) for key, child in node["fields"].items()}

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


class _Placeholder:
    """Takes the place of one of the user's classes, which are never imported."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{type(self).__name__}.{name} was not stored with the incident, which keeps a batch's data but "
            "not its classes. Rebuild the object in loss_fn, or pass replay(..., batch=...)."
        )


class _Container(_Placeholder):
    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Move the tensors: the one method that nearly every batch class has."""
        return map_tensors(lambda tensor: tensor.to(*args, **kwargs), self)


class _Mapping(_Container, dict[Any, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else super().__getattr__(name)


class _Object(_Container):
    """An object whose attributes are also keys."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]
