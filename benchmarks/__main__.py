"""Runs the benchmarks one after another, each in its own process: all of them, or those that are named."""

import subprocess
import sys

NAMES = (
    "scan",
    "steps",
    "dropping",
    "trainer",
    "callbacks",
    "diagnosis",
    "gradients",
    "logs",
    "scaling",
    "device",
    "gpu",
    "detector",
    "spikes",
    "recovery",
)

chosen = sys.argv[1:] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from: {', '.join(NAMES)}.")
for name in chosen:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
