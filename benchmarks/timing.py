"""Times rivals in turn, so that a change in the machine's speed falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from rich.console import Console
from rich.table import Table


def take_turns(rivals: Mapping[str, Callable[[], object]], *, rounds: int, warm_up: int = 1) -> dict[str, list[float]]:
    """Call each rival once per round, rotating who goes first, and return the seconds of each call."""
    names = list(rivals)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for round_ in range(-warm_up, rounds):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            rivals[name]()
            if round_ >= 0:
                seconds[name].append(time.perf_counter() - start)
    return seconds


def spread(values: Sequence[float], form: str = ".3f") -> str:
    """Return the median, with the quartiles in brackets."""
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:{form}} [{low:{form}}, {high:{form}}]"


def print_ratios(title: str, seconds: Mapping[str, Sequence[float]], *, against: str) -> None:
    """Print each rival's time, and its ratio to one rival's time in the same round."""
    rows = [
        (
            name,
            f"{statistics.median(times) * 1e3:,.3f}",
            spread([ours / theirs for ours, theirs in zip(times, seconds[against], strict=True)]),
        )
        for name, times in seconds.items()
    ]
    print_table(title, ("", "median ms", "ratio [quartiles]"), rows)


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print one result."""
    table = Table(*columns, box=None)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, width=120)
    console.print(f"\n{title}", style="bold")
    console.print(table)
