"""A tensor described in a line."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorSummary:
    """A tensor's counts of bad values and the range of its finite ones, or in `error` why it is unreadable."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    minimum: float | None = None
    maximum: float | None = None
    error: str | None = None

    @property
    def bad(self) -> int:
        """How many values are not finite."""
        return self.nan + self.posinf + self.neginf

    @property
    def status(self) -> str:
        """In words: "finite", the counts, or the error."""
        if self.error:
            return f"unreadable: {self.error}"
        counts = ((self.nan, "NaN"), (self.posinf, "+inf"), (self.neginf, "-inf"))
        return ", ".join(f"{count:,} {kind}" for count, kind in counts if count) or "finite"
