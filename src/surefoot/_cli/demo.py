"""`surefoot demo`"""

import argparse
import logging
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console

from surefoot._extras import needs_extra
from surefoot._records.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--directory", type=Path, default="incidents", metavar="DIR", help="default: incidents")


def run(args: argparse.Namespace) -> int:
    """Train the same network without a guard, under `surefoot run`, and with the one line."""
    with needs_extra("demo"):  # here, a missing extra is reported and --help works
        from surefoot._cli import digits
    from surefoot._guard import Guard

    console = Console(highlight=False)
    console.out(f"digits.py trains on handwritten digits. {len(digits.BLANK_ROWS)} of the scans are blank.")

    console.out("\n$ python digits.py", style="bold")
    training = digits.Training()
    accuracy = training.run()
    is_ruined = any(parameter.isnan().any() for parameter in training.model.parameters())
    console.out(accuracy + ". The weights are NaN." * is_ruined, style="red")

    console.out("\n$ surefoot run digits.py", style="bold")
    command = [sys.executable, "-m", "surefoot", "run", "--directory", args.directory, "-m", digits.__name__]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        console.out(printable(done.stderr))
        return 1
    console.out(printable(_without_repeats(done.stderr)))
    console.out(done.stdout.strip(), style="green")

    console.out('\nOr add one line: guard = surefoot.Guard(model, optimizer, on_fault="skip")', style="bold")
    training = digits.Training()
    with Guard(training.model, training.optimizer, on_fault="skip", directory=None) as guard, ExitStack() as undo:
        logger = logging.getLogger("surefoot")
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)  # the guard logs every skip as a warning, and one has been shown already
        accuracy = training.run()
    console.out("Skipped {skips} of {steps:,} steps. ".format(**guard.counts) + accuracy, style="green")
    return 0


def _without_repeats(log: str) -> str:
    """Keep the first incident and the summary."""
    entries = re.split(r"\n(?=\S)", log.strip())
    first = [entry for entry in entries if entry.startswith("Step")][:1]
    return "\n".join([*first, "...", entries[-1]])
