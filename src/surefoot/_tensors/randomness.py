"""The state of every global random generator that a training step may draw from."""

import ctypes
import random
from typing import Any, NamedTuple, Self

import numpy as np
import torch

_Twister = ctypes.c_char * (4 * 625)  # 624 words and a position
# Reading these generators costs more than all else in a small model's step, and few loops draw from them. So
# each state is kept beside the bytes of its twister, and read again only when those have changed.
_last_python: tuple[bytes, Any] = (b"", None)
_last_numpy: tuple[bytes, Any] = (b"", None)

_PYTHON_GENERATOR = random._inst
_PYTHON_TWISTER = _Twister.from_address(id(_PYTHON_GENERATOR) + object.__basicsize__)  # in CPython an id is an address


class RandomState(NamedTuple):
    """The generators of torch (the CPU's, and the accelerators' once in use), Python and NumPy."""

    cpu: torch.Tensor
    #: A row per device, from the current one on, so that another process can restore it to its own.
    accelerator: torch.Tensor | None
    python: tuple[Any, ...]
    numpy: Any

    @classmethod
    def capture(cls) -> Self:
        """Read the generators, without a device sync."""
        backend = _accelerator()
        device_state = torch.stack([backend.get_rng_state(i) for i in _devices()]) if backend else None
        return cls(torch.get_rng_state(), device_state, _python_state(), _numpy_state())

    def restore(self) -> None:
        """Set the generators. An accelerator's state is passed over where none is in use."""
        global _last_numpy
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None and (backend := _accelerator()):
            for index, state in zip(_devices(), self.accelerator, strict=False):
                backend.set_rng_state(state, index)
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        _last_numpy = b"", None

    def to_tensors(self) -> dict[str, torch.Tensor]:
        """Return the state as CPU tensors alone, for storing."""
        _, words, gauss = self.python
        stored = {
            "cpu": self.cpu,
            "python": torch.tensor(words, dtype=torch.int64),
            "python_gauss": torch.tensor([] if gauss is None else [gauss], dtype=torch.float64),
        }
        if self.numpy["bit_generator"] == "MT19937":  # the default; `set_bit_generator` can install others
            twister, cached = self.numpy["state"], [self.numpy["gauss"]] * self.numpy["has_gauss"]
            stored["numpy"] = torch.tensor([*twister["key"].tolist(), twister["pos"]], dtype=torch.int64)
            stored["numpy_gauss"] = torch.tensor(cached, dtype=torch.float64)
        return stored if self.accelerator is None else {**stored, "accelerator": self.accelerator}

    @classmethod
    def from_tensors(cls, stored: dict[str, torch.Tensor]) -> Self:
        """The inverse of `to_tensors`."""
        python = (3, tuple(stored["python"].tolist()), next(iter(stored["python_gauss"].tolist()), None))
        numpy = _numpy_state()
        if "numpy" in stored:
            *key, position = stored["numpy"].tolist()
            gauss = stored["numpy_gauss"].tolist()
            twister = {"key": np.array(key, dtype=np.uint32), "pos": position}
            numpy = {
                "bit_generator": "MT19937",
                "state": twister,
                "has_gauss": len(gauss),
                "gauss": sum(gauss),
            }
        return cls(stored["cpu"], stored.get("accelerator"), python, numpy)


def _python_state() -> Any:
    global _last_python
    raw = _PYTHON_TWISTER.raw
    if raw != _last_python[0] or _last_python[1][2] != _PYTHON_GENERATOR.gauss_next:  # type: ignore[attr-defined]
        _last_python = raw, random.getstate()
    return _last_python[1]


def _numpy_state() -> Any:
    global _last_numpy
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    raw = _Twister.from_address(generator.ctypes.state_address).raw
    last_raw, state = _last_numpy
    if raw != last_raw or state["has_gauss"]:  # a cached normal deviate is used up without moving the twister
        state = np.random.get_state(legacy=False)
        _last_numpy = raw, state
    return state


def _devices() -> list[int]:
    current, count = torch.accelerator.current_device_index(), torch.accelerator.device_count()
    return [(current + offset) % count for offset in range(count)]


def _accelerator() -> Any:
    """Return the accelerator's module, unless reading its generator would be the first use of the device."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    backend = torch.get_device_module(device)
    in_use = getattr(backend, "is_initialized", backend.is_available)
    return backend if in_use() else None
