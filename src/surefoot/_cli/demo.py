"""`surefoot demo`"""

import argparse
import logging
import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from surefoot._records.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments."""
    parser.add_argument("--directory", type=Path, default="incidents", metavar="DIR", help="default: incidents")


def run(args: argparse.Namespace) -> int:
    """Train the same network twice, without a guard and with one."""
    from surefoot._cli.digits import (
        BLANK_SCANS,
        Training,
    )  # here, a missing extra is reported and --help works
    from surefoot._guard import Guard

    console = Console(highlight=False)
    console.out(f"Training on handwritten digits. {BLANK_SCANS} of the scans are blank.")

    console.out("\nWithout surefoot", style="bold")
    plain = Training()
    losses = plain.fit(plain.batches())
    died = next(step for step, loss in enumerate(losses) if math.isnan(loss))
    console.out(f"The loss is NaN from step {died} on. Test accuracy: {plain.accuracy():.1%}", style="red")

    console.out("\nWith surefoot", style="bold")
    guarded = Training()
    guard = Guard(guarded.model, guarded.optimizer, on_fault="skip", directory=args.directory)
    with guard, _unlogged():
        guarded.fit(guard.watch(guarded.batches()), observe=guard.observe)
    first = next(incident for incident in guard.incidents if incident.kind == "fault")
    console.out(first)
    skipped = "Skipped {skips} of {steps:,} steps.".format(**guard.counts)
    console.out(f"{skipped} Test accuracy: {guarded.accuracy():.1%}", style="green")
    if first.directory:
        console.out(printable(f"\nSee them all with: surefoot show {shlex.quote(str(args.directory))}"))
    return 0


@contextmanager
def _unlogged() -> Iterator[None]:
    """The guard logs every skip as a warning, and one is enough to read here."""
    logger = logging.getLogger("surefoot")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
