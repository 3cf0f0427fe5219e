"""What the guard adds to a healthy step, beside the other ways to watch for NaN."""

import contextlib
import io
import itertools
import time

import torch

import surefoot
from benchmarks.timing import print_ratios, print_table, spread, take_turns
from benchmarks.workloads import Workload, gpt2, mlp, resnet18


def guarded(work: Workload, **options):
    """Return a function that runs one more iteration of a watched loop."""
    guard = surefoot.Guard(work.model, work.optimizer, directory=None, **{"on_fault": "skip"} | options)
    batches = iter(guard.watch(itertools.repeat(work.batch)))

    def step():
        batch = next(batches)
        work.optimizer.zero_grad()
        loss = work.loss_fn(work.model, batch)
        guard.observe(loss)
        loss.backward()
        work.optimizer.step()

    step.guard = guard
    return step


def checked_by_hand(work: Workload):
    def step():
        work.optimizer.zero_grad()
        loss = work.loss_fn(work.model, work.batch)
        loss.backward()
        if torch.isfinite(loss) and all(torch.isfinite(p.grad).all() for p in work.model.parameters()):
            work.optimizer.step()

    return step


def with_detect_anomaly(work: Workload):
    def step():
        with torch.autograd.set_detect_anomaly(True):
            work.step()

    return step


def with_debug_underflow_overflow(work: Workload):
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(work.model)

    def step():
        with contextlib.redirect_stdout(io.StringIO()):
            work.step()

    return step


def repeated(step, times: int):
    def run():
        for _ in range(times):
            step()

    return run


def share_inside_the_guard(work: Workload, *, steps: int, **options) -> list[float]:
    """Return, per step, the time in the guard's own code over the time outside it.

    Two copies of one model differ by more than 0.5% in speed, so a ratio of whole steps cannot resolve that.
    """
    step, inside = guarded(work, **options), [0.0]

    def timed(method):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            inside[0] += time.perf_counter() - start
            return result

        return call

    engine = step.guard._engine
    for name in ("begin", "observe", "enter_update", "judge_update", "leave_update", "end", "conclude"):
        setattr(engine, name, timed(getattr(engine, name)))
    backward_end = engine._early_scan._backward_end
    backward_end._finish = timed(backward_end._finish)
    shares = []
    for _ in range(5 + steps):
        inside[0], start = 0.0, time.perf_counter()
        step()
        shares.append(inside[0] / (time.perf_counter() - start - inside[0]))
    return shares[5:]


def main() -> None:
    rows = []
    for name, build in (("GPT-2", gpt2), ("ResNet-18", resnet18)):
        rivals = {
            "no guard": build().step,
            "no guard, a second copy": build().step,
            "surefoot": guarded(build()),
            "detect_anomaly": with_detect_anomaly(build()),
            "DebugUnderflowOverflow": with_debug_underflow_overflow(build()),
        }
        print_ratios(f"A healthy step of {name}", take_turns(rivals, rounds=40, warm_up=3), against="no guard")
        usual = share_inside_the_guard(build(), steps=30)
        with_snapshots = share_inside_the_guard(build(), steps=100, on_fault="rollback")
        rows.append((name, spread(usual, ".2%"), f"{sum(with_snapshots) / len(with_snapshots):.2%}"))
    print_table("Time in the guard's own code, as a share of the step", ("", "median", "mean with snapshots"), rows)

    rivals = {"no guard": mlp().step, "isfinite by hand": checked_by_hand(mlp()), "surefoot": guarded(mlp())}
    seconds = take_turns({name: repeated(step, 100) for name, step in rivals.items()}, rounds=40)
    print_ratios("100 healthy steps of a small MLP", seconds, against="isfinite by hand")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
