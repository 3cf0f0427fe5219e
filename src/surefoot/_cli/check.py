"""`surefoot check LOG`: runs the guard's detector over the log of a past run."""

import argparse
import json
import math
from pathlib import Path

from rich.console import Console
from rich.table import Table

from surefoot._cli.check_plots import STYLES, draw_in_terminal, save_plot
from surefoot._detect import Detector, Event
from surefoot._logs import Curve, read_curve
from surefoot._records.text import printable

_EVENTS_SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 for a healthy log or spikes alone, 1 for worse, and 2 for bad input."
    parser.add_argument(
        "log",
        type=Path,
        metavar="LOG",
        help="a CSV, TSV, JSON Lines, trainer_state.json or TensorBoard event file, or a run's folder",
    )
    for option, what in (("--loss", "loss"), ("--step", "step"), ("--grad-norm", "gradient norm")):
        parser.add_argument(option, metavar="COLUMN", help=f"the {what} (default: found by its name)")
    parser.add_argument("--json", action="store_true", help="print the events as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save a plot as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    curve = read_curve(args.log, step=args.step, loss=args.loss, grad_norm=args.grad_norm)
    detector = Detector()
    events = list(filter(None, map(detector.update, curve.steps, curve.losses, curve.grad_norms)))
    failure = next((event for event in events if event.kind != "spike"), None)
    if args.plot:
        save_plot(curve, events, args.plot)
    console = Console(stderr=args.json, markup=False, emoji=False, highlight=False)
    if args.json:
        print(json.dumps({"events": [{"kind": e.kind, "step": e.step, "onset": e.onset} for e in events]}))
    else:
        console.print(printable(_heading(args.log, curve)), end="\n\n", soft_wrap=True)
        console.print(draw_in_terminal(curve, events, console), end="\n\n", soft_wrap=True)
        if events:
            console.print(_table(events), "")
        console.print(_verdict(failure, events), style="bold", soft_wrap=True)
    if detector.unsettled and failure is None:
        curve.notes.append("The log ends in a rise that is too short to judge.")
    for note in curve.notes:
        console.print(printable(note), style="dim", soft_wrap=True)
    return int(failure is not None)


def _heading(path: Path, curve: Curve) -> str:
    names = ", ".join(repr(name) for name in curve.columns if name)
    return f"{path.name}: steps {curve.steps[0]:,} to {curve.steps[-1]:,}, {len(curve.steps):,} logged ({names})"


def _table(events: list[Event]) -> Table:
    # Where they do not all fit, spikes give way.
    shown = sorted(events, key=lambda event: event.kind == "spike")[:_EVENTS_SHOWN]
    table = Table("event", box=None, pad_edge=False)
    for title in ("step", "onset", "loss", "baseline"):
        table.add_column(title, justify="right")
    for event in sorted(shown, key=lambda event: event.step):
        baseline = "" if math.isnan(event.baseline) else f"{event.baseline:.4g}"
        cells = (event.kind.replace("_", "-"), f"{event.step:,}", f"{event.onset:,}", f"{event.loss:.4g}")
        table.add_row(*cells, baseline, style=STYLES[event.kind].color)
    if len(events) > len(shown):
        table.add_row(f"and {len(events) - len(shown):,} more: see --json")
    return table


def _verdict(failure: Event | None, events: list[Event]) -> str:
    if failure is None:
        return f"No divergence and no non-finite loss{', only spikes' if events else ''}."
    if failure.kind == "divergence":
        return (
            f"The run diverged, which was clear at step {failure.step:,}. "
            f"Resume from a checkpoint before step {failure.onset:,}."
        )
    value = "gradient norm" if math.isfinite(failure.loss) else "loss"
    since = f" The trouble began at step {failure.onset:,}." if failure.onset < failure.step else ""
    return f"The {value} was not finite at step {failure.step:,}.{since}"
