"""What a diagnosis costs on the reference GPT-2, and how often it and `detect_anomaly` find the culprit."""

import logging
import re
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import surefoot
from benchmarks import workloads
from benchmarks.timing import print_ratios, print_table, take_turns
from tests.cases.loading import FAULTS, Case, raises
from tests.diagnosis.steps import once

_MAX_TIME, _MAX_MEMORY = 3, 1.5


def _backward_fault(model, tokens):
    """A loss whose gradient goes bad at the very end of the backward pass, so that all of it is traced."""
    embedded = model.transformer.wte(tokens)
    blank = embedded * (torch.arange(len(tokens)) != 3)[:, None, None]
    return model(inputs_embeds=blank.square().sqrt(), labels=tokens).loss


def _forward_fault(model, tokens):
    """A loss whose NaN is made before the first layer, and spreads through all of them."""
    blank = model.transformer.wte(tokens) * (torch.arange(len(tokens)) != 3)[:, None, None]
    return model(inputs_embeds=blank / blank.std(-1, keepdim=True), labels=tokens).loss


def _replay(workload, loss_fn):
    return once(workload.model, workload.batch, loss_fn)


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
    model, optimizer, tokens, loss_fn = traced.model, traced.optimizer, traced.batch, traced.loss_fn
    traced.step()
    replays = {
        "plain step": plain.step,
        "traced replay, healthy": lambda: _replay(traced, loss_fn),
        "traced replay, forward fault": lambda: _replay(traced, _forward_fault),
        "traced replay, backward fault": lambda: _replay(traced, _backward_fault),
        "diagnose, healthy": lambda: surefoot.diagnose(model, tokens, loss_fn),
        "diagnose, healthy, with the update": lambda: surefoot.diagnose(model, tokens, loss_fn, optimizer=optimizer),
    }
    print_ratios(
        f"Time, reference GPT-2 (a replay may take {_MAX_TIME} steps)",
        take_turns(replays, rounds=7),
        against="plain step",
    )

    replays["diagnose, with a search"] = lambda: surefoot.diagnose(model, tokens, _backward_fault)
    plain.optimizer.zero_grad()  # or the profiler would see memory freed that it never saw allocated
    peaks = {name: _peak_bytes(function) for name, function in replays.items()}
    rows = [(name, f"{peak / 2**20:.0f}", f"{peak / peaks['plain step']:.2f}") for name, peak in peaks.items()]
    print_table(
        f"Peak tensor memory beyond the weights and optimizer state (at most {_MAX_MEMORY} times)",
        ("", "MiB", "ratio"),
        rows,
    )


def _by_anomaly_mode(case: Case) -> surefoot.Diagnosis | None:
    """Return the node that `detect_anomaly` names, and the case's innermost line in its traceback."""
    model, _, batch, loss_fn = case.build()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.autograd.detect_anomaly():
                loss_fn(model, batch).backward()
        except Exception as error:  # its own, or that of a case which rejects the value
            node = re.search(r"Function '(.*)' returned nan", str(error))
            forward = next((str(w.message) for w in caught if "Error detected" in str(w.message)), "")
            lines = re.findall(rf'{re.escape(case.path.name)}", line (\d+)', forward)
            lineno = int(lines[-1]) if lines else None
            return surefoot.Diagnosis(op=node and node[1], filename=str(case.path), lineno=lineno)
    return None


def _by_guard(case: Case, *, watches: bool) -> surefoot.Diagnosis | None:
    """Return what a guard finds in a plain loop, whether it skips the step or the step raises."""
    model, optimizer, batch, loss_fn = case.build()
    guard = surefoot.Guard(model, optimizer, on_fault="skip", directory=None)
    with suppress(surefoot.TrainingDiverged, *([Exception] if raises(case.path) else [])), guard:
        for item in guard.watch([batch]) if watches else [batch]:
            loss_fn(model, item).backward()
            optimizer.step()
    return guard.incidents[0].diagnosis if guard.incidents else None


def _has_origin(case: Case, found: surefoot.Diagnosis) -> bool:
    """Return whether the operation and line are right; for a fault that has none, the entry or the tensor."""
    if case.culprit and (Path(found.filename or ""), found.lineno) != (case.path, case.culprit):
        return False
    if "op" in case.expected:
        return case.accepts_op(found.op)
    return all(getattr(found, field) == case.expected[field] for field in case.expected.keys() - {"samples", "cause"})


def _has_samples(case: Case, found: surefoot.Diagnosis) -> bool:
    return found.samples == case.expected["samples"]


def accuracy() -> None:
    cases = [Case(path) for path in FAULTS]
    columns = {
        "operation and line": (_has_origin, [case for case in cases if case.culprit]),
        "origin, of all faults": (_has_origin, cases),
        "samples": (_has_samples, [case for case in cases if case.expected["samples"]]),
    }
    rows = []
    tools = {
        "diagnose": Case.diagnose,
        "one-line guard": partial(_by_guard, watches=False),
        "watch": partial(_by_guard, watches=True),
        "detect_anomaly": _by_anomaly_mode,
    }
    for name, tool in tools.items():
        found = {case: tool(case) or surefoot.Diagnosis() for case in cases}
        scores = [f"{sum(right(c, found[c]) for c in among)} of {len(among)}" for right, among in columns.values()]
        rows.append((name, *scores))
    print_table("Right answers on the faults in tests/cases", ("", *columns), rows)


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("surefoot").setLevel(logging.CRITICAL)
    cost()
    accuracy()


if __name__ == "__main__":
    main()
