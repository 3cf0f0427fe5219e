"""The syncs, kernels and device memory that the guard adds to a step: on a GPU, or else on the stand-in for one."""

import logging
from contextlib import suppress

with suppress(ImportError):  # this torch has CUDA, or there is no compiler
    import tests.standin  # noqa: F401

import torch

from benchmarks.timing import print_table
from tests.devices import kernels_of
from tests.gpu.costs import Training

MODEL = {"layers": 12, "width": 96, "batch_size": 8, "length": 32, "vocabulary": 1024}
SAMPLED, NOT_SAMPLED, FAULTY = 10, 11, 14
FAULTS = {
    "a NaN input": "input",
    "a fault in the forward pass": "forward",
    "a fault in the backward pass": "backward",
    "overwritten weights": "weight",
    "a spike, without clipping": "spike",
}


def measure(step, fault, **settings):
    """Return the syncs, peak bytes and kernels of one step of a run."""
    found = []
    with Training(**MODEL, **settings) as training:
        for _ in range(step):
            training.step()
        kernels = kernels_of(lambda: found.append(training.cost(fault)))
    return found[0].syncs.total(), found[0].peak_bytes, kernels


def row(name, step, fault=None, **settings):
    plain_syncs, plain_bytes, plain_kernels = measure(2, None, guard=None, **settings)
    syncs, peak_bytes, kernels = measure(step, fault, guard={}, **settings)
    added = f"{syncs - plain_syncs:,}", f"{kernels - plain_kernels:,} to {plain_kernels:,}"
    return name, *added, f"{peak_bytes / plain_bytes:.2f}"


def main() -> None:
    if not torch.cuda.is_available():
        print("\nNothing was counted: there is no CUDA device, and the stand-in could not be loaded.")
        return
    logging.disable(logging.WARNING)
    rows = [
        row("healthy", NOT_SAMPLED),
        row("healthy, fp16 with a scaler", NOT_SAMPLED, autocast=torch.float16),
        row("healthy, sampled for the layer history", SAMPLED),
        *(row(name, FAULTY, fault, clips=fault != "spike") for name, fault in FAULTS.items()),
    ]
    title = f"A step of a GPT-2 with 148 tensors on {torch.cuda.get_device_name()}"
    print_table(title, ("", "added syncs", "added kernels", "peak memory"), rows)


if __name__ == "__main__":
    main()
