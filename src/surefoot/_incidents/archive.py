"""A tree of values in one safetensors file, whose metadata describes all that is not a tensor."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from surefoot._errors import IncidentError
from surefoot._incidents.decoding import Decoder
from surefoot._incidents.encoding import Encoder
from surefoot._incidents.folders import flush

_HEADER_BYTES_PER_TENSOR = 128


class Archive:
    """A tree that is ready to be written. Its tensors are not copied until then."""

    def __init__(self, tree: Any) -> None:
        encoder = Encoder()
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
        for key, tensor in self._tensors.items():
            data = tensor.resolve_conj().resolve_neg().cpu().contiguous()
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
            return Decoder(tensors, device).decode(json.loads(file.metadata()["tree"]))
    except (OSError, torch.OutOfMemoryError) as error:
        raise IncidentError(f"Cannot read {path}: {error}") from error
    except Exception as error:
        raise IncidentError(f"Cannot open {path}: it is truncated or damaged ({error!r}).") from error
