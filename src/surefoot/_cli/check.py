"""`surefoot check LOG`: runs the guard's detector over the log of a past run."""

import argparse
import json
import math
from pathlib import Path

from rich.console import Console
from rich.table import Table

from surefoot._cli.check_plots import STYLES, draw_in_terminal, save_plot
from surefoot._detect import Event
from surefoot._logs import FORMATS, Curve, Verdict, check_runs, read_runs
from surefoot._records.text import printable

_EVENTS_SHOWN = 20
_RUNS_SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 for a healthy log or spikes alone, 1 for worse, and 2 if it could not check."
    parser.add_argument("log", type=Path, metavar="LOG", help=f"a file, or a run's folder. It reads {FORMATS}")
    for option, what in (
        ("--loss", "the loss"),
        ("--step", "the step"),
        ("--grad-norm", "the gradient norm"),
        ("--by", "what tells runs apart, such as a fold"),
    ):
        parser.add_argument(option, metavar="COLUMN", help=f"{what} (default: found by its name)")
    parser.add_argument("--repeats", choices=("run", "epoch", "resume"), help="what a step that comes again means")
    parser.add_argument("--blank", choices=("nan", "skip"), help="what a step without a loss means")
    parser.add_argument("--json", action="store_true", help="print the events as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save a plot as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in ("step", "loss", "grad_norm", "by", "repeats", "blank")}
    verdicts = check_runs(read_runs(args.log, **options))
    ranked = sorted(verdicts, key=lambda verdict: (not verdict.failure, not verdict.events))
    curve, events, failure, _ = ranked[0]
    if args.plot and curve.steps:
        save_plot(curve, events, args.plot)
    console = Console(stderr=args.json, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if args.json:
        print(json.dumps(_as_json(verdicts)))
    elif curve.steps:
        console.print(printable(_heading(args.log, curve)), end="\n\n")
        console.print(draw_in_terminal(curve, events, console), end="\n\n")
        if events:
            console.print(_table(events), "", soft_wrap=False)
    for verdict in ranked[:_RUNS_SHOWN]:
        if verdict.failure or not args.json:
            console.print(printable(_sentence(verdict)), style="bold")
    if len(verdicts) > _RUNS_SHOWN:
        console.print(f"{sum(bool(v.failure) for v in verdicts):,} of {len(verdicts):,} runs failed.", style="bold")
    notes = dict.fromkeys([*(note for verdict in verdicts for note in verdict.notes), *curve.notes])
    for note in list(notes)[-_RUNS_SHOWN:]:
        console.print(printable(note), style="dim")
    return int(failure is not None)


def _as_json(verdicts: list[Verdict]) -> dict[str, object]:
    events, skips = [], []
    for curve, found, _, _ in verdicts:
        name = {"run": curve.name} if curve.name else {}
        events += [{"kind": event.kind, "step": event.step, "onset": event.onset, **name} for event in found]
        skips += [{"skips": last.skips, "steps": last.steps, **name} for last in curve.counts[-1:] if last.skips]
    return {"events": events, **({"skips": skips} if skips else {})}


def _heading(path: Path, curve: Curve) -> str:
    names = ", ".join(repr(name) for name in curve.columns if name)
    title = ", ".join(filter(None, (path.name, curve.name)))
    return f"{title}: {curve.unit}s {curve.steps[0]:,} to {curve.steps[-1]:,}, {len(curve.steps):,} logged ({names})"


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


def _sentence(verdict: Verdict) -> str:
    healthy = f"No divergence and no non-finite loss{', only spikes' if verdict.events else ''}."
    return ": ".join(filter(None, (verdict.curve.name, verdict.failure or healthy)))
