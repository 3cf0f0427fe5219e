"""Counts the detector's false alarms, misses and delays on small runs that are really trained."""

import statistics
from itertools import product

import torch

from benchmarks.timing import print_table
from tests.detect.curves import events_in, failures, kinds
from tests.detect.runs import HEALTHY, STEADY, train

SEEDS = range(100, 105)  # not among those on which the thresholds were chosen
HEALTHY_STEPS = 1500
ALLOWED_DELAY = 60
TROUBLES = {"rate": "rate times 300", "garbage": "weights overwritten", "data": "corrupt data"}


def false_alarms(name: str) -> list[str]:
    runs = [train(*HEALTHY[name], steps=HEALTHY_STEPS, seed=seed) for seed in SEEDS]
    found = [kind for rows in runs for kind in kinds(events_in(rows))]
    return [name, str(found.count("spike")), str(len(found) - found.count("spike"))]


def catches(trouble: str, at: int) -> list[str]:
    runs = [
        train(*recipe, steps=at + ALLOWED_DELAY, seed=seed, trouble=trouble, at=at)
        for recipe, seed in product(STEADY.values(), SEEDS)
    ]
    caught = [event for rows in runs for event in failures(events_in(rows))[:1] if event.step >= at]
    delays = [event.step - at for event in caught]
    return [
        f"{TROUBLES[trouble]} at step {at}",
        f"{len(caught)} of {len(runs)}",
        f"{statistics.median(delays):.0f}, {max(delays)}" if delays else "",
        str(sum(event.onset > at for event in caught)),
    ]


def main() -> None:
    torch.set_num_threads(1)
    print_table(
        f"Healthy runs of {HEALTHY_STEPS:,} steps, {len(SEEDS)} seeds each",
        ("", "spikes", "divergences or non-finite"),
        [false_alarms(name) for name in HEALTHY],
    )
    print_table(
        f"Failures, in {len(STEADY)} kinds of run",
        ("", f"caught in {ALLOWED_DELAY} steps", "median, longest delay", "onset too late"),
        [catches(trouble, at) for trouble, at in product(TROUBLES, (60, 400))],
    )


if __name__ == "__main__":
    main()
