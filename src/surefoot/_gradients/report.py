"""The result of a gradient check, and its tables for the terminal."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rich.console import Console, RenderableType, group
from rich.table import Column, Table
from rich.text import Text

from surefoot._records.text import printable

_MAX_ROWS = 20
_STYLES = {"ok": "green", "failed": "bold red", "inconclusive": "yellow"}

Verdict = Literal["ok", "failed", "inconclusive"]


@dataclass(frozen=True)
class GradientEntry:
    """One entry's gradient from the backward pass and from finite differences; complex for a complex tensor.

    `index` and `value` are None where no single entry could be told from the noise. The gradients are then
    derivatives along a random direction.
    """

    name: str
    index: tuple[int, ...] | None
    value: float | complex | None
    analytical: float | complex
    numerical: float | complex
    step_size: float
    tolerance: float

    @property
    def error(self) -> float:
        """The absolute difference between the two gradients."""
        return abs(self.analytical - self.numerical)

    @property
    def relative_error(self) -> float:
        """The difference, as a share of the larger gradient."""
        return self.error and self.error / max(abs(self.analytical), abs(self.numerical))


@dataclass(frozen=True)
class TensorCheck:
    """The verdict on one parameter or input. An error in one entry below about `tolerance` would not show."""

    name: str
    verdict: Verdict
    summary: str
    step_size: float | None = None
    tolerance: float | None = None
    failures: tuple[GradientEntry, ...] = ()
    #: The entries that were compared one by one and found right.
    passed: tuple[GradientEntry, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Culprit:
    """Code whose gradient is wrong although everything that it calls is right."""

    #: The innermost module, as `named_modules` names it; None outside the model.
    module: str | None
    #: The class of the autograd function or module; None for the loss function's own code.
    name: str | None
    is_function: bool = False
    #: Where its `backward`, or a module's `forward`, is defined.
    filename: str | None = None
    lineno: int | None = None

    def __str__(self) -> str:
        owner = {None: "loss_fn", "": "the model"}.get(self.module, f"module {self.module}")
        if self.name is None:
            what = "loss_fn itself, outside any module"
        elif self.is_function:
            what = f"{self.name}.backward, called by {owner}"
        else:
            what = f"{self.name}, called by loss_fn" if self.module is None else f"{owner} ({self.name})"
        return f"{what}, at {self.filename}:{self.lineno}" if self.filename else what


@dataclass(frozen=True, repr=False)
class GradientReport:
    """The result of `check_gradients`. It prints as a table, and is true only if it is `ok`."""

    tensors: tuple[TensorCheck, ...]
    culprits: tuple[Culprit, ...]
    loss: float
    #: The type that the check worked in: "float64" where the model allows it.
    dtype: str
    forward_passes: int
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """The worst of the tensors' verdicts."""
        verdicts = {tensor.verdict for tensor in self.tensors}
        return "failed" if "failed" in verdicts else "ok" if verdicts == {"ok"} else "inconclusive"

    @property
    def ok(self) -> bool:
        """Whether every tensor was checked, and found right."""
        return self.verdict == "ok"

    @property
    def failures(self) -> list[GradientEntry]:
        """The wrong entries that were found: at least one for each tensor that failed."""
        return [failure for tensor in self.tensors for failure in tensor.failures]

    def __bool__(self) -> bool:
        return self.ok

    def __rich__(self) -> RenderableType:
        return render(self, verbose=False)

    def __repr__(self) -> str:
        console = Console(width=160, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(render(self, verbose=False))
        return "\n".join(line.rstrip() for line in capture.get().splitlines())


@group()
def render(report: GradientReport, *, verbose: bool) -> Iterator[RenderableType]:
    """Return the verdict and what went wrong; if `verbose`, also everything that went right."""
    yield Text(_headline(report), style=_STYLES[report.verdict])
    for line in (*(f"The gradient goes wrong in {culprit}." for culprit in report.culprits), *report.notes):
        yield Text(printable(line))
    tensors = [tensor for tensor in report.tensors if verbose or tensor.verdict != "ok"]
    columns = ("tensor", "verdict", "step size", "tolerance", "summary")
    yield from _table(columns, [_tensor_row(tensor) for tensor in tensors], verbose)
    columns = ("value", "analytical", "numerical", "error", "relative")
    yield from _table(("wrong entry", *columns), [_entry_row(entry) for entry in report.failures], verbose)
    if verbose:
        passed = [_entry_row(entry) for tensor in report.tensors for entry in tensor.passed]
        yield from _table(("right entry", *columns), passed, verbose)


def _headline(report: GradientReport) -> str:
    total = len(report.tensors)
    count = sum(tensor.verdict == report.verdict for tensor in report.tensors)
    verdict, state = {
        "ok": ("passed", "right"),
        "failed": ("failed", "wrong"),
        "inconclusive": ("inconclusive", "not checked"),
    }[report.verdict]
    return (
        f"Gradient check {verdict}: {count:,} of {total:,} tensors {state} "
        f"(loss {report.loss:.6g}, {report.dtype}, {report.forward_passes:,} forward passes)."
    )


def _tensor_row(tensor: TensorCheck) -> Sequence[str]:
    numbers = (_number(tensor.step_size, ".1e"), _number(tensor.tolerance, ".1e"))
    return tensor.name, tensor.verdict, *numbers, tensor.summary


def _entry_row(entry: GradientEntry) -> Sequence[str]:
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
