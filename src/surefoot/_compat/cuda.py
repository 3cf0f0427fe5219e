"""What is particular to CUDA: graph capture, scarce memory, and the seed of cuDNN's RNN dropout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def is_capturing() -> bool:
    """Return whether kernels go into a CUDA graph. A sync would abort it, and a kernel of ours would stay in it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_large_share_of_memory(tensor: Tensor) -> bool:
    """Return whether a few copies of a tensor would raise the peak of a GPU's memory by more than a tenth."""
    return tensor.is_cuda and tensor.nbytes > 2**20 and tensor.nbytes > torch.cuda.memory_allocated(tensor.device) / 32


def set_rng_state(backend: Any, state: Tensor, index: int) -> None:
    """Set a device's RNG state. `torch.cuda.set_rng_state` would also make cuDNN's next RNN reseed its dropout."""
    if backend is torch.cuda and torch.cuda.default_generators:
        # This is a second generator on the same state, and only the one that is set asks for a new seed.
        torch.cuda.default_generators[index].graphsafe_get_state().set_state(state.clone())
    else:
        backend.set_rng_state(state, index)


@contextmanager
def rng_state_kept(devices: set[torch.device]) -> Iterator[None]:
    """Undo the block's draws on the CPU and on these accelerators."""
    backends = {device: torch.get_device_module(device) for device in devices}
    cpu, states = torch.get_rng_state(), {device: backends[device].get_rng_state(device) for device in devices}
    try:
        yield
    finally:
        torch.set_rng_state(cpu)
        for device, state in states.items():
            set_rng_state(backends[device], state, device.index or 0)


def has_cudnn_dropout(model: nn.Module) -> bool:
    """Return whether some dropout masks come from cuDNN's own state, which the RNG state does not include."""
    rnns = (rnn for rnn in model.modules() if isinstance(rnn, nn.RNNBase) and rnn.training and rnn.dropout)
    return torch.backends.cudnn.enabled and any(p.is_cuda for rnn in rnns for p in rnn.parameters())


@contextmanager
def without_cudnn() -> Iterator[None]:
    """`torch.backends.cudnn.flags` would also reset the flags that it is not given."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
