"""How the guard's time and memory grow with ten times the job, and whether a long run leaks. Needs Linux."""

import gc
import logging
import math
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.steps import guarded, own_shares, repeated
from benchmarks.timing import print_table
from benchmarks.workloads import mlp

#: The width, the batch size and the number of steps. A width of 3,240 has ten times the parameters of 1,000.
JOBS = {
    "base": (1000, 64, 30),
    "10 x parameters": (3240, 64, 30),
    "10 x batch": (1000, 640, 30),
    "10 x steps": (1000, 64, 300),
}


def megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1000


def run_job(width: int, batch_size: int, steps: int, *, guard: bool) -> tuple[float, float]:
    """Return the seconds of the job, and how far it raised the peak memory."""
    torch.set_num_threads(1)
    repeated(guarded(mlp()), 2)()  # so that imports are not counted
    before, work = megabytes("VmHWM"), mlp(width=width, batch_size=batch_size)
    start = time.perf_counter()
    repeated(guarded(work) if guard else work.step, steps)()
    return time.perf_counter() - start, megabytes("VmHWM") - before


def long_run(steps: int = 100_000) -> list[tuple[str, ...]]:
    """Train with rollback on and a fault every 1,000 steps, and note what the process holds."""
    torch.set_num_threads(1)
    logging.getLogger("surefoot").setLevel(logging.CRITICAL)
    work = mlp()
    step, rows = guarded(work, on_fault="rollback"), []
    bad = work.batch[0] * math.nan
    for number in range(1, steps + 1):
        if number % 1000 == 500:
            step.guard.step((bad, work.batch[1]), work.loss_fn)
        else:
            step.guard.step(work.batch, work.loss_fn)
        if number % (steps // 4) == 0:
            gc.collect()
            held = f"{megabytes('VmRSS'):,.1f}", f"{len(gc.get_objects()):,}", str(len(step.guard.incidents))
            rows.append((f"{number:,}", *held))
    return rows


def in_a_new_process(function):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function).result()


def main() -> None:
    rows = []
    for name, (width, batch_size, steps) in JOBS.items():
        (plain_seconds, plain_peak), (seconds, peak) = (
            in_a_new_process(partial(run_job, width, batch_size, steps, guard=guard)) for guard in (False, True)
        )
        share = statistics.median(own_shares(partial(mlp, width=width, batch_size=batch_size), steps=steps))
        rows.append(
            (name, f"{plain_seconds:.2f}", f"{seconds:.2f}", f"{share:.1%}", f"{plain_peak:.0f}", f"{peak:.0f}")
        )
    columns = ("", "plain s", "guarded s", "in the guard", "plain peak MB", "guarded peak MB")
    print_table("Ten times the job", columns, rows)
    print_table("A long run", ("steps", "resident MB", "Python objects", "incidents"), in_a_new_process(long_run))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
