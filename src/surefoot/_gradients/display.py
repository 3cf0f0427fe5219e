"""A gradient report as tables for the terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from surefoot._records.text import printable

if TYPE_CHECKING:
    from surefoot._gradients.report import GradientEntry, GradientReport, TensorCheck

_MAX_ROWS = 20
_STYLES = {"ok": "green", "failed": "bold red", "inconclusive": "yellow"}


def as_text(report: "GradientReport") -> str:
    """Return the report as plain text."""
    console = Console(width=160, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(render(report, verbose=False))
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def render(report: "GradientReport", *, verbose: bool) -> RenderableType:
    """Return the verdict and what went wrong; if `verbose`, also everything that went right."""
    return Group(*_parts(report, verbose))


def _parts(report: "GradientReport", verbose: bool) -> Iterator[RenderableType]:
    yield Text(_headline(report), style=_STYLES[report.verdict])
    for line in (*(f"The error enters in {culprit}." for culprit in report.culprits), *report.notes):
        yield Text(printable(line))
    tensors = [tensor for tensor in report.tensors if verbose or tensor.verdict != "ok"]
    columns = ("tensor", "verdict", "step size", "tolerance", "summary")
    yield from _table(columns, [_tensor_row(tensor) for tensor in tensors], verbose)
    columns = ("value", "analytical", "numerical", "error", "relative")
    yield from _table(("wrong entry", *columns), [_entry_row(entry) for entry in report.failures], verbose)
    if verbose:
        passed = [_entry_row(entry) for tensor in report.tensors for entry in tensor.passed]
        yield from _table(("right entry", *columns), passed, verbose)


def _headline(report: "GradientReport") -> str:
    total = len(report.tensors)
    count = sum(tensor.verdict == report.verdict for tensor in report.tensors)
    verdict, state = {
        "ok": ("passed", "right"),
        "failed": ("failed", "wrong"),
        "inconclusive": ("inconclusive", "not judged"),
    }[report.verdict]
    return (
        f"Gradient check {verdict}: {count:,} of {total:,} tensors {state} "
        f"(loss {report.loss:.6g}, {report.dtype}, {report.forward_passes:,} forward passes)."
    )


def _tensor_row(tensor: "TensorCheck") -> Sequence[str]:
    numbers = (_number(tensor.step_size, ".1e"), _number(tensor.tolerance, ".1e"))
    return tensor.name, tensor.verdict, *numbers, tensor.summary


def _entry_row(entry: "GradientEntry") -> Sequence[str]:
    place = " along a direction" if entry.index is None else str(list(entry.index) or "")
    numbers = (_number(number, ".6g") for number in (entry.value, entry.analytical, entry.numerical))
    return entry.name + place, *numbers, f"{entry.error:.2e}", f"{entry.relative_error:.2%}"


def _number(number: complex | None, form: str) -> str:
    return "" if number is None else format(number, form)


def _table(columns: Iterable[str], rows: Sequence[Sequence[str]], whole: bool) -> Iterator[RenderableType]:
    if not rows:
        return
    table = Table(*(Column(name, overflow="fold") for name in columns), box=None)
    for row in rows if whole else rows[:_MAX_ROWS]:
        table.add_row(*(Text(printable(cell), style=_STYLES.get(cell, "")) for cell in row))
    yield Text()
    yield table
    if table.row_count < len(rows):
        yield Text(f" and {len(rows) - table.row_count:,} more; verbose=True lists them all")
