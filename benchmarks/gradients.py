"""Finding one wrong gradient entry among a million, against LBANN's method and `torch.autograd.gradcheck`.

The rivals that go entry by entry would take hours. Each is timed on a small part of the same model and scaled
up by its count of forward passes. With --distilgpt2, that pretrained model is checked instead.
"""

import argparse
import contextlib
import logging
import sys
import time

import torch
from torch import nn

from benchmarks.timing import print_table
from benchmarks.workloads import classification_loss
from surefoot import check_gradients

WRONG_TENSOR, WRONG_ENTRY, SMALL_TENSOR = "2.weight", (617, 283), "2.bias"


class Spoil(torch.autograd.Function):
    """The identity, with one entry of its gradient 10% too large."""

    @staticmethod
    def forward(ctx, weight):
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        grad[WRONG_ENTRY] *= 1.1
        return grad


class SpoiltLinear(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, Spoil.apply(self.weight), self.bias)


class OutOfPasses(Exception):
    """Ends a run of gradcheck that has fallen back to its slow mode."""


def build(middle):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 1000), nn.Tanh(), middle(1000, 1000), nn.Tanh(), nn.Linear(1000, 10))
    return model, (torch.randn(16, 16), torch.randint(10, (16,)))


def run_ours(middle, **options):
    """Return the passes, the seconds and the report."""
    start = time.perf_counter()
    report = check_gradients(*build(middle), classification_loss, **options)
    return report.forward_passes, time.perf_counter() - start, report


def run_gradcheck(middle, *, only=None, max_passes=float("inf"), **options):
    """Return the passes, the seconds and the verdict, which is None if the passes ran out."""
    model, (x, y) = build(middle)
    chosen = {name: p for name, p in model.double().named_parameters() if only in (None, name)}
    passes, verdict = 0, None

    def loss(*values):
        nonlocal passes
        passes += 1
        if passes > max_passes:
            raise OutOfPasses
        logits = torch.func.functional_call(model, dict(zip(chosen, values, strict=True)), x.double())
        return nn.functional.cross_entropy(logits, y)

    start = time.perf_counter()
    with contextlib.suppress(OutOfPasses):
        verdict = torch.autograd.gradcheck(loss, tuple(chosen.values()), raise_exception=False, **options)
    return passes, time.perf_counter() - start, verdict


def scaled(run, passes):
    """Return the passes and the seconds of a whole run, from those of a part."""
    return passes, run[1] * passes / run[0]


def million():
    entries = sum(parameter.numel() for parameter in build(nn.Linear)[0].parameters())
    run_ours(nn.Linear), run_gradcheck(nn.Linear, fast_mode=True)  # warm-up
    *ours, report = run_ours(SpoiltLinear)
    named = [(failure.name, failure.index) for failure in report.failures] == [(WRONG_TENSOR, WRONG_ENTRY)]
    *healthy, healthy_report = run_ours(nn.Linear)
    by_entry = scaled(run_ours(SpoiltLinear, method="entries", only=SMALL_TENSOR), 4 * entries)
    slow = scaled(run_gradcheck(SpoiltLinear, only=SMALL_TENSOR), 2 * entries)
    rows = [
        ("check_gradients", *ours, "names the entry" if named else f"MISSES it: {report.verdict}"),
        ("  on the correct model", *healthy, healthy_report.verdict),
        ("entry by entry", *by_entry, "extrapolated"),
        ("gradcheck, slow", *slow, "extrapolated"),
    ]
    outcomes = {True: "passes the wrong gradient", False: "fails", None: "falls back to slow; extrapolated"}
    for name, options in {
        "gradcheck, fast": {},
        "  atol=1e-12, rtol=1e-7": {"atol": 1e-12, "rtol": 1e-7},
    }.items():
        *cost, verdict = run_gradcheck(SpoiltLinear, fast_mode=True, max_passes=200, **options)
        if verdict is None:  # it goes through the whole of the wrong tensor
            cost = scaled(cost, 2 * build(nn.Linear)[0].get_parameter(WRONG_TENSOR).numel())
        rows.append((name, *cost, outcomes[verdict]))
    print_table(
        f"One gradient entry 10% off, among {entries:,}",
        ("", "forward passes", "ratio", "seconds", "ratio", "outcome"),
        [
            (name, f"{n:,}", f"{n / ours[0]:,.2f}", f"{seconds:,.2f}", f"{seconds / ours[1]:,.2f}", outcome)
            for name, n, seconds, outcome in rows
        ],
    )


def distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).train()
    text = "The gradient of the loss tells each weight which way to move, and how far."
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    torch.manual_seed(0)
    start, start_cpu = time.perf_counter(), time.process_time()
    report = check_gradients(model, tokens, lambda model, tokens: model(tokens, labels=tokens).loss)
    seconds = f"{time.perf_counter() - start:.0f}", f"{time.process_time() - start_cpu:.0f}"
    print_table(
        f"Pretrained distilgpt2, in training mode, on {tokens.numel()} tokens",
        ("verdict", "type", "tensors", "forward passes", "seconds", "CPU seconds"),
        [(report.verdict, report.dtype, str(len(report.tensors)), str(report.forward_passes), *seconds)],
    )
    if not report.ok or report.notes:
        print(report)


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distilgpt2", action="store_true", help="download and check distilgpt2")
    arguments = parser.parse_args(argv)
    torch.set_num_threads(1)
    logging.getLogger("surefoot").setLevel(logging.ERROR)
    distilgpt2() if arguments.distilgpt2 else million()


if __name__ == "__main__":
    main(sys.argv[1:])
