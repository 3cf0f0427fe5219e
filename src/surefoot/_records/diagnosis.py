"""The explanation of one fault."""

from dataclasses import dataclass
from typing import Literal

from surefoot._records.display import as_html, as_text
from surefoot._records.summary import TensorSummary

Phase = Literal["input", "parameter", "forward", "backward", "optimizer"]
Cause = Literal["batch", "model", "transient"]


@dataclass(frozen=True)
class Location:
    """A line of source, with its text as it was when the fault happened."""

    filename: str
    lineno: int
    function: str
    source: str


@dataclass(frozen=True)
class Hop:
    """One operation on the way from the origin of a bad value to the harm; `bad` of `total` outputs were."""

    op: str
    phase: Phase
    module: str | None
    location: Location | None
    bad: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Where a fault came from. A field is None where it does not apply or is not known."""

    phase: Phase | None = None
    op: str | None = None
    module: str | None = None
    filename: str | None = None
    lineno: int | None = None
    function: str | None = None
    #: The text of the line at `lineno`, and the numbered lines around it.
    source: str | None = None
    context: tuple[tuple[int, str], ...] = ()
    #: For a fault inside library code, the library's line.
    library: Location | None = None
    path: str | None = None
    tensor: str | None = None
    samples: list[int] | None = None
    hint: str | None = None
    #: What was harmed, as a clause: "the loss is NaN".
    harm: str | None = None
    cause: Cause | None = None
    #: False when the step was repeated and came out healthy; None when it was not repeated.
    reproduced: bool | None = None
    spread: tuple[Hop, ...] = ()
    tensors: tuple[TensorSummary, ...] = ()

    def __str__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)
