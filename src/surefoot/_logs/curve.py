"""One run's losses."""

from bisect import bisect_left
from dataclasses import dataclass, field

from surefoot._logs.names import Choice
from surefoot._logs.skips import Count


@dataclass(frozen=True)
class Curve:
    """A run's readings at rising steps, the columns that they came from, and notes on the log."""

    #: What tells the run from the log's others, such as "fold 2"; empty if there are none.
    name: str
    steps: list[int]
    losses: list[float]
    grad_norms: list[float | None]
    learning_rates: list[float | None]
    #: Given only where the steps are not the log's own, and so would not lead the reader to the place.
    epochs: list[float | None]
    #: The non-finite losses in rows that later rows replace, by step.
    replaced: dict[int, float]
    #: What `steps` counts: "step", "epoch" or "row".
    unit: str
    #: Whether it is one of several series that share their steps, for a reason that the log does not give.
    is_guess: bool
    columns: Choice
    notes: list[str]
    #: The guard's counts, if it logged any. A run that skipped its steps may have these and no readings.
    counts: list[Count] = field(default_factory=list)

    @classmethod
    def without_losses(cls, name: str, counts: list[Count]) -> "Curve":
        return cls(name, [], [], [], [], [], {}, "step", False, Choice(), [], counts)

    def index(self, step: int) -> int:
        """Return the position of a step's readings."""
        return min(bisect_left(self.steps, step), len(self.steps) - 1)

    def where(self, step: int) -> str:
        """Name a step, for a message."""
        epoch = self.epochs[self.index(step)] if self.epochs else None
        return f"{self.unit} {step:,}" + ("" if epoch is None else f" (epoch {epoch:g})")
