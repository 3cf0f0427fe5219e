"""What the guard adds to a healthy step, beside the other ways to watch for NaN."""

import contextlib
import io
import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter

import torch

import surefoot
from benchmarks.timing import print_ratios, print_table, spread, take_turns
from benchmarks.workloads import Workload, gpt2, host_bound_gpt2, mlp, resnet18
from surefoot._patching import wrap


def guarded(work: Workload, **options):
    """Return a function that runs one more step under a one-line guard."""
    guard = surefoot.Guard(work.model, work.optimizer, directory=None, **{"on_fault": "skip"} | options)

    def step():
        work.step()

    step.guard = guard
    return step


def in_own_process(build: Callable[[], Callable[[], object]]) -> Callable[[], object]:
    """Return a function that runs `build()`'s step in a forked process, and waits for it.

    An open guard wraps parts of torch, which would slow the unguarded rivals in its process too.
    """
    ours, theirs = multiprocessing.Pipe()

    def serve():
        ours.close()
        step = build()
        with contextlib.suppress(EOFError):
            while theirs.recv():
                step()
                theirs.send(True)

    multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
    return lambda: (ours.send(True), ours.recv())


def beside_a_guard(step: Callable[[], object]) -> Callable[[], object]:
    """Return `step`, in a process where another model is guarded and has been trained."""
    other = guarded(mlp())
    other()
    return lambda keep=other: step()


def predicting(work: Workload):
    return torch.no_grad()(partial(work.loss_fn, work.model.eval(), work.batch))


def checked_by_hand(work: Workload):
    def step():
        work.optimizer.zero_grad()
        loss = work.loss_fn(work.model, work.batch)
        loss.backward()
        if torch.isfinite(loss) and all(torch.isfinite(p.grad).all() for p in work.model.parameters()):
            work.clip()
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


def time_outside_torch(work: Workload, *, steps: int, **options) -> list[tuple[float, float]]:
    """Return, per step, the seconds outside and inside the forward pass, backward pass, clipping and update.

    Two copies of one model differ by more than 0.5% in speed, so a ratio of whole steps cannot resolve that.
    """
    inside = [0.0]

    def timed(sign, function, *args, **kwargs):
        begun = time.perf_counter()
        result = function(*args, **kwargs)
        inside[0] += sign * (time.perf_counter() - begun)
        return result

    with contextlib.ExitStack() as stack:
        # These go on first, so that the guard's own wrappers lie outside them.
        parts = [(work.model, "forward"), (torch.autograd, "backward"), (Workload, "clip")]
        for owner, name in [*parts, (work.optimizer, "zero_grad"), (work.optimizer, "step")]:
            stack.callback(wrap(owner, name, partial(timed, 1)))
        step = guarded(work, **options) if options else work.step
        stack.callback(step.guard.close if options else int)
        for hooks in (work.optimizer._optimizer_step_pre_hooks, work.optimizer._optimizer_step_post_hooks):
            hooks.update({key: partial(timed, -1, hook) for key, hook in hooks.items()})
        seconds = []
        for _ in range(steps):
            inside[0], begun = 0.0, time.perf_counter()
            step()
            seconds.append((time.perf_counter() - begun - inside[0], inside[0]))
    return seconds


def own_shares(build, *, steps: int, **options) -> list[float]:
    """Return the guard's own time in each step after the first 20, as a share of the rest."""
    usual = statistics.median(outside for outside, _ in time_outside_torch(build(), steps=5))
    seconds = time_outside_torch(build(), steps=20 + steps, **{"on_fault": "skip"} | options)[20:]
    return [(outside - usual) / inside for outside, inside in seconds]


def with_a_read_of_the_gradients(work: Workload):
    def read(optimizer, *_):
        flat = torch.nn.utils.parameters_to_vector(p.grad for p in optimizer.param_groups[0]["params"])
        flat.dot(flat).item()

    work.optimizer.register_step_pre_hook(read)
    return work.step


def compare(title: str, builders: dict, *, steps: int, rounds: int, warm_up: int, against: str = "no guard") -> None:
    rivals = {name: in_own_process(lambda build=build: repeated(build(), steps)) for name, build in builders.items()}
    print_ratios(title, take_turns(rivals, rounds=rounds, warm_up=warm_up), against=against)


def main() -> None:
    gpt2(layers=1, width=8, heads=1)  # imports transformers before the forks
    builders = {
        "no guard": lambda: host_bound_gpt2().step,
        "no guard, a second copy": lambda: host_bound_gpt2().step,
        "one read of the gradients": lambda: with_a_read_of_the_gradients(host_bound_gpt2()),
        "surefoot, record=False": lambda: guarded(host_bound_gpt2(), record=False),
        "surefoot": lambda: guarded(host_bound_gpt2()),
    }
    compare("20 healthy steps of the host-bound GPT-2", builders, steps=20, rounds=40, warm_up=10)

    rows = []
    for name, build in (("GPT-2", gpt2), ("ResNet-18", resnet18)):
        builders = {
            "no guard": lambda build=build: build().step,
            "surefoot": lambda build=build: guarded(build()),
            "detect_anomaly": lambda build=build: with_detect_anomaly(build()),
            "DebugUnderflowOverflow": lambda build=build: with_debug_underflow_overflow(build()),
        }
        compare(f"A healthy step of {name}", builders, steps=1, rounds=15, warm_up=3)
        shares = own_shares(build, steps=100, on_fault="rollback")
        rows.append((name, spread(shares, ".2%"), f"{statistics.mean(shares):.2%}"))
    print_table("The guard's own time, as a share of the step", ("", "median", "mean with a snapshot"), rows)

    builders = {
        "no guard": lambda: mlp().step,
        "isfinite by hand": lambda: checked_by_hand(mlp()),
        "surefoot": lambda: guarded(mlp()),
    }
    compare("100 healthy steps of a small MLP", builders, steps=100, rounds=40, warm_up=3)

    for name, build, steps in (("host-bound GPT-2", host_bound_gpt2, 10), ("small MLP", mlp, 100)):
        for doing, step_of in (("trains", attrgetter("step")), ("predicts", predicting)):
            builders = {
                "no guard": lambda build=build, step_of=step_of: step_of(build()),
                "a guard on another model": lambda build=build, step_of=step_of: beside_a_guard(step_of(build())),
            }
            compare(f"An unguarded {name} that {doing}", builders, steps=steps, rounds=40, warm_up=12)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
