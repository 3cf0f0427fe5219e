"""What a diagnosis costs on the reference GPT-2, and how often it and `detect_anomaly` find the culprit."""

import re
import warnings
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import surefoot
from benchmarks import workloads
from benchmarks.timing import print_ratios, print_table, take_turns
from surefoot._diagnosis import Trace
from tests.cases.loading import FAULTS, Case


def _backward_fault(model, tokens):
    """A loss whose bad gradient has to cross the whole model before it reaches a parameter."""
    embedded = model.transformer.wte(tokens)
    blank = embedded * (torch.arange(len(tokens)) != 3)[:, None, None]
    return model(inputs_embeds=blank.square().sqrt(), labels=tokens).loss


def _forward_fault(model, tokens):
    """A loss whose NaN is made before the first layer, and spreads through all of them."""
    blank = model.transformer.wte(tokens) * (torch.arange(len(tokens)) != 3)[:, None, None]
    return model(inputs_embeds=blank / blank.std(-1, keepdim=True), labels=tokens).loss


def _replay(workload, loss_fn):
    workload.model.zero_grad()
    with Trace(workload.model, workload.batch) as trace:
        loss_fn(workload.model, workload.batch).backward()
    workload.model.zero_grad()
    return trace.explain()


def _peak_bytes(function) -> int:
    """Return the most tensor memory that a call holds at once, above what was held before it."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def cost() -> None:
    plain, traced = workloads.gpt2(), workloads.gpt2()
    model, optimizer, tokens, loss_fn = traced
    traced.step()
    replays = {
        "plain step": plain.step,
        "traced replay, healthy": lambda: _replay(traced, loss_fn),
        "traced replay, forward fault": lambda: _replay(traced, _forward_fault),
        "traced replay, backward fault": lambda: _replay(traced, _backward_fault),
        "diagnose, healthy": lambda: surefoot.diagnose(model, tokens, loss_fn),
        "diagnose, healthy, with the update": lambda: surefoot.diagnose(model, tokens, loss_fn, optimizer=optimizer),
    }
    print_ratios("Time, reference GPT-2", take_turns(replays, rounds=7), against="plain step")

    plain.optimizer.zero_grad()  # or the profiler would see memory freed that it never saw allocated
    peaks = {name: _peak_bytes(function) for name, function in replays.items()}
    rows = [(name, f"{peak / 2**20:.0f}", f"{peak / peaks['plain step']:.2f}") for name, peak in peaks.items()]
    print_table("Peak tensor memory, beyond the weights and optimizer state", ("", "MiB", "ratio"), rows)


def _by_anomaly_mode(case: Case) -> tuple[str | None, int | None]:
    """Return the node that `detect_anomaly` names, and the case's innermost line in its traceback."""
    model, _, batch, loss_fn = case.build()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.autograd.detect_anomaly():
                loss_fn(model, batch).backward()
        except (RuntimeError, ValueError) as error:
            node = re.search(r"Function '(.*)' returned nan", str(error))
            forward = next((str(w.message) for w in caught if "Error detected" in str(w.message)), "")
            lines = re.findall(rf'{re.escape(case.path.name)}", line (\d+)', forward)
            return node and node[1], int(lines[-1]) if lines else None
    return None, None


def _by_surefoot(case: Case) -> tuple[str | None, int | None]:
    found = case.diagnose()
    return (found.op, found.lineno if Path(found.filename or "") == case.path else None) if found else (None, None)


def accuracy() -> None:
    cases = [case for case in map(Case, FAULTS) if case.culprit]
    rows = []
    for name, tool in (("surefoot", _by_surefoot), ("detect_anomaly", _by_anomaly_mode)):
        answers = [(case, *tool(case)) for case in cases]
        right = sum(case.accepts_op(op) and line == case.culprit for case, op, line in answers)
        rows.append((name, f"{right} of {len(cases)}"))
    print_table("Forward and backward faults in tests/cases", ("", "right operation and line"), rows)


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    cost()
    accuracy()


if __name__ == "__main__":
    main()
