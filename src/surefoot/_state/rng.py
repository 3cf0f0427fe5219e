"""The state of every global random generator that a training step may draw from."""

import random
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from surefoot._compat.cuda import set_rng_state
from surefoot._compat.twisters import twisters


class RNGState(NamedTuple):
    """The generators of torch (the CPU's, and the accelerators' once in use), Python and NumPy."""

    cpu: torch.Tensor
    #: A row per device, from the current one on, so that another process can restore it to its own.
    accelerator: torch.Tensor | None
    python: tuple[Any, ...]
    numpy: Any

    @classmethod
    def capture(cls) -> "RNGState":
        """Read the generators, without a device sync."""
        backend = _accelerator_module() and _accelerator()
        device_state = torch.stack([backend.get_rng_state(i) for i in _devices(backend)]) if backend else None
        return cls(torch.get_rng_state(), device_state, *twisters.states())

    def restore(self) -> None:
        """Set the generators. An accelerator's state is passed over where none is in use."""
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None and (backend := _accelerator()):
            for index, state in zip(_devices(backend), self.accelerator, strict=False):
                set_rng_state(backend, state, index)
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        twisters.numpy = None, None

    def changes_since(self, earlier: "RNGState") -> dict[str, Any]:
        """Return the generators that have been drawn from, by the names of their fields."""
        now, then = self.to_tensors(), earlier.to_tensors()
        changed = {key.removesuffix("_gauss") for key in now if key not in then or not now[key].equal(then[key])}
        return {name: getattr(self, name) for name in changed}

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
    def from_tensors(cls, stored: dict[str, torch.Tensor]) -> "RNGState":
        """The inverse of `to_tensors`."""
        python = (3, tuple(stored["python"].tolist()), next(iter(stored["python_gauss"].tolist()), None))
        numpy = twisters.states()[1]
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


def _devices(backend: Any) -> list[int]:
    current = backend.current_device() if hasattr(backend, "current_device") else 0  # MPS has one device
    count = backend.device_count()
    return [(current + offset) % count for offset in range(count)]


@cache
def _accelerator_module() -> Any:
    try:
        device = torch.accelerator.current_accelerator()
    except RuntimeError:  # torch 2.6 has this way to say that there is none
        return None
    return device and torch.get_device_module(device)


def _accelerator() -> Any:
    """Return the accelerator's module, unless reading its generator would be the first use of the device."""
    backend = _accelerator_module()
    return backend if backend and getattr(backend, "is_initialized", backend.is_available)() else None
