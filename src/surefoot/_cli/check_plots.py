"""Plots a loss curve with its events, in the terminal or as a file."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from surefoot._detect import Event
from surefoot._errors import UsageError
from surefoot._extras import needs_extra
from surefoot._logs import Curve, import_numpy
from surefoot._records.text import printable


class _Style(NamedTuple):
    mark: str
    color: str
    ink: str


STYLES = {
    "spike": _Style("^", "yellow", "#b8860b"),
    "divergence": _Style("D", "red", "#c62828"),
    "non_finite": _Style("N", "magenta", "#8e24aa"),
}

_HEIGHT = 12
_WIDEST = 120
_MARGIN = 11
_FILE_TYPES = (".png", ".svg", ".pdf")
_FILE_COLUMNS = 2000
_LARGEST_DRAWN = 1e100  # axes overflow near the end of the float range


def draw_in_terminal(curve: Curve, events: Sequence[Event], console: Console) -> Text:
    """Draw the range of the loss in each column of the terminal, with a mark under each event."""
    width = max(min(console.width, _WIDEST) - _MARGIN - 1, 10)
    ranges = _ranges(curve.steps, curve.losses, width)
    plot = Text()
    if ranges:
        _draw_bands(plot, ranges, width, " .'|" if console.options.ascii_only else " ▄▀█")
    axis = [Text("-", "dim")] * width
    for event in sorted(events, key=lambda event: event.kind != "spike"):
        style = STYLES[event.kind]
        axis[_column(event.step, curve.steps, width)] = Text(style.mark, f"bold {style.color}")
    first, last = f"{curve.steps[0]:,}", f"{curve.steps[-1]:,}"
    margin = " " * _MARGIN
    return Text.assemble(plot, margin, *axis, f"\n{margin}{first} {last.rjust(width - len(first) - 1)}")


def save_plot(curve: Curve, events: Sequence[Event], path: Path) -> None:
    """Save the loss, and the gradient norm if there is one, with each event shaded from its onset."""
    if path.suffix.lower() not in _FILE_TYPES:
        raise UsageError(f"Cannot write {path}: a plot's name must end in {', '.join(_FILE_TYPES)}.")
    with needs_extra("report"):
        import_numpy()
        from matplotlib.figure import Figure

    panels: list[tuple[str | None, Sequence[float | None]]]
    panels = [(curve.columns.loss, curve.losses), (curve.columns.grad_norm, curve.grad_norms)]
    series = [(name, values) for name, values in panels if name]
    figure = Figure(figsize=(10, 1 + 3 * len(series)), layout="constrained")
    stack = figure.subplots(len(series), sharex=True, squeeze=False)[:, 0]
    first, span = curve.steps[0], curve.steps[-1] - curve.steps[0]
    for axes, (name, values) in zip(stack, series, strict=True):
        ranges = _ranges(curve.steps, values, _FILE_COLUMNS)
        steps = [first + column * span / (_FILE_COLUMNS - 1) for column in ranges for _ in range(2)]
        axes.plot(steps, [value for pair in ranges.values() for value in pair], linewidth=0.8)
        axes.set_yscale("log" if ranges and _is_wide(*_extremes(ranges)) else "linear")
        axes.set_ylabel(printable(name), parse_math=False)
        for kind, style in STYLES.items():
            spans = [(event.onset, event.step - event.onset) for event in events if event.kind == kind]
            if spans:
                look = {
                    "facecolor": (style.ink, 0.2),
                    "edgecolor": style.ink,
                    "label": kind.replace("_", "-"),
                }
                axes.broken_barh(spans, (0, 1), transform=axes.get_xaxis_transform(), **look)
    stack[-1].set_xlabel(curve.unit)
    if events:
        stack[0].legend(loc="upper right")
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def _draw_bands(plot: Text, ranges: dict[int, tuple[float, float]], width: int, blocks: str) -> None:
    """Append the rows of the plot. Each character holds two levels."""
    low, high = _extremes(ranges)
    scale = math.log if _is_wide(low, high) else float
    span = scale(high) - scale(low) or 1.0
    levels = {
        column: [round((scale(value) - scale(low)) / span * (2 * _HEIGHT - 1)) for value in pair]
        for column, pair in ranges.items()
    }
    bands = [levels.get(column, [-1, -1]) for column in range(width)]
    labels = {
        _HEIGHT - 1: f"{high:.4g}",
        _HEIGHT // 2: "log scale" if scale is math.log else "",
        0: f"{low:.4g}",
    }
    for row in reversed(range(_HEIGHT)):
        cells = (blocks[(a <= 2 * row <= b) + 2 * (a <= 2 * row + 1 <= b)] for a, b in bands)
        plot.append(f"{labels.get(row, ''):>{_MARGIN - 1}} ", "dim")
        plot.append("".join(cells).rstrip() + "\n", "cyan")


def _ranges(steps: list[int], values: Sequence[float | None], width: int) -> dict[int, tuple[float, float]]:
    """Return the least and greatest value in each column, so that thinning a curve hides no spike."""
    column_of = partial(_column, steps=steps, width=width)
    edges = [bisect_left(steps, column, key=column_of) for column in range(width + 1)]
    ranges = {}
    for column, (start, stop) in enumerate(pairwise(edges)):
        if drawn := [v for v in values[start:stop] if v is not None and abs(v) < _LARGEST_DRAWN]:
            ranges[column] = min(drawn), max(drawn)
    return ranges


def _column(step: int, steps: list[int], width: int) -> int:
    return (step - steps[0]) * (width - 1) // (steps[-1] - steps[0] or 1)


def _extremes(ranges: dict[int, tuple[float, float]]) -> tuple[float, float]:
    lows, highs = zip(*ranges.values(), strict=True)
    return min(lows), max(highs)


def _is_wide(low: float, high: float) -> bool:
    return 0 < 3 * low < high
