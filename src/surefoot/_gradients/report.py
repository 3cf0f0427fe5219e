"""The result of a gradient check."""

from dataclasses import dataclass, field
from typing import Literal

from rich.console import RenderableType

from surefoot._gradients import display

Verdict = Literal["ok", "failed", "inconclusive"]


@dataclass(frozen=True)
class GradientEntry:
    """One entry's gradient by both routes; complex for a complex tensor.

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
        """Whether every tensor was judged, and found right."""
        return self.verdict == "ok"

    @property
    def failures(self) -> list[GradientEntry]:
        """The wrong entries that were found: at least one for each tensor that failed."""
        return [failure for tensor in self.tensors for failure in tensor.failures]

    def __bool__(self) -> bool:
        return self.ok

    def __rich__(self) -> RenderableType:
        return display.render(self, verbose=False)

    def __repr__(self) -> str:
        return display.as_text(self)
