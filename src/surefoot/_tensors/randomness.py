"""The state of every global random generator that a training step may draw from."""

import random
from typing import Any, NamedTuple, Self

import numpy as np
import torch


class RandomState(NamedTuple):
    """The generators of torch (the CPU's, and the current accelerator's once in use), Python and NumPy."""

    cpu: torch.Tensor
    accelerator: torch.Tensor | None
    python: tuple[Any, ...]
    numpy: Any

    @classmethod
    def capture(cls) -> Self:
        """Read the generators, without a device sync."""
        backend = _accelerator()
        device_state = backend.get_rng_state() if backend else None
        return cls(torch.get_rng_state(), device_state, random.getstate(), np.random.get_state())

    def restore(self) -> None:
        """Set the generators. An accelerator's state is passed over where none is in use."""
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None and (backend := _accelerator()):
            backend.set_rng_state(self.accelerator)
        random.setstate(self.python)
        np.random.set_state(self.numpy)

    def to_tensors(self) -> dict[str, torch.Tensor]:
        """Return the state as CPU tensors alone, for storing."""
        _, words, gauss = self.python
        _, key, position, has_gauss, cached = self.numpy
        stored = {
            "cpu": self.cpu,
            "python": torch.tensor(words, dtype=torch.int64),
            "python_gauss": torch.tensor([] if gauss is None else [gauss], dtype=torch.float64),
            "numpy": torch.tensor([*key.tolist(), position], dtype=torch.int64),
            "numpy_gauss": torch.tensor([cached] if has_gauss else [], dtype=torch.float64),
        }
        return stored if self.accelerator is None else {**stored, "accelerator": self.accelerator}

    @classmethod
    def from_tensors(cls, stored: dict[str, torch.Tensor]) -> Self:
        """The inverse of `to_tensors`."""
        python = (3, tuple(stored["python"].tolist()), next(iter(stored["python_gauss"].tolist()), None))
        *key, position = stored["numpy"].tolist()
        gauss = stored["numpy_gauss"].tolist()
        numpy = ("MT19937", np.array(key, dtype=np.uint32), position, len(gauss), sum(gauss, 0.0))
        return cls(stored["cpu"], stored.get("accelerator"), python, numpy)


def _accelerator() -> Any:
    """Return the accelerator's module, unless reading its generator would be the first use of the device."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    backend = torch.get_device_module(device)
    in_use = getattr(backend, "is_initialized", backend.is_available)
    return backend if in_use() else None
