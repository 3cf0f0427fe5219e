"""The device that the tests train on, and what a block of code costs there. It may be a GPU or the stand-in."""

import os
import sys
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

STANDIN = sys.modules.get("tests.standin")
#: Where the guard's core tests and the integrations' contract run. Tests that are marked `gpu` always use "cuda".
DEVICE = "cuda" if STANDIN else os.environ.get("TEST_DEVICE", "cpu")

#: What the devices' RNG states add to a snapshot.
RNG_BYTES = torch.cuda.device_count() * len(torch.cuda.get_rng_state()) if DEVICE == "cuda" else 0

every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
not_on_standin = pytest.mark.skipif(STANDIN is not None, reason="the stand-in has no such part")


def to_device(batch, device=DEVICE):
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}


def built_on(device):
    """Return a context in which new tensors are on the device."""
    return nullcontext() if device == "cpu" else torch.device(device)


@contextmanager
def counted_syncs():
    """Yield a count of the syncs, by the line of surefoot that caused each, and under None those of other code."""
    syncs = Counter()

    def note(message, *_):
        if "called a synchronizing" in str(message):
            frames = traceback.walk_stack(sys._getframe())
            lines = (f"{name}:{line}" for f, line in frames if (name := f.f_globals["__name__"]).startswith("surefoot"))
            syncs[next(lines, None)] += 1

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode("default")


def syncs_of(work):
    with counted_syncs() as syncs:
        work()
    return syncs.total()


def kernels_of(work):
    """Return the launches and copies. The stand-in counts an operation on a list of tensors as one."""
    if STANDIN:
        before = STANDIN.state.kernels
        work()
        return STANDIN.state.kernels - before
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        work()
    return sum("LaunchKernel" in event.name or event.name.startswith("cudaMemcpy") for event in recorded.events())


def peak_bytes_of(work):
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()
