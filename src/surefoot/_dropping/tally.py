"""Counts over the steps of a run. All ranks give them the same numbers."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping

# `max_skip_share` applies to the samples of so many steps, so that failing weights cannot hide behind them.
_RECENT_STEPS, _FEWEST_STEPS = 50, 20
# A value is common to the dropped rows if nearly all have it, and chance would seldom give that.
_FEWEST_ROWS, _NEARLY_ALL, _CHANCE = 5, 0.9, 1e-4
_MAX_ROWS = 1000


class DroppedShare:
    """The share of the samples that the latest steps have done without."""

    def __init__(self) -> None:
        self._shares: deque[tuple[int, float]] = deque(maxlen=_RECENT_STEPS)

    def excess(self, step: int, share: float, limit: float) -> str:
        """Count a step. If that passes the limit, return a sentence that says so, and start again."""
        self._shares.append((step, share))
        steps = min(max(step + 1, _FEWEST_STEPS), _RECENT_STEPS)
        if (recent := sum(each for number, each in self._shares if number > step - steps) / steps) <= limit:
            return ""
        self._shares.clear()
        return (
            f"That makes {recent:.0%} of the samples of {steps} steps (max_skip_share={limit}), which is too many to "
            "drop."
        )


class RowCount:
    """How many samples the model has been given. Which axis of its input has them is known from the first drop."""

    def __init__(self) -> None:
        self.along_axes = [0, 0]
        self._axes = {0, 1}

    def note_axes(self, axes: Iterable[int]) -> None:
        self._axes.intersection_update(axes)

    @property
    def total(self) -> int:
        """Zero if it is not known."""
        return self.along_axes[min(self._axes)] if self._axes else 0


class CommonValues:
    """Looks for a label that the dropped rows share."""

    def __init__(self) -> None:
        self._dropped: dict[str, dict[Hashable, int]] = defaultdict(dict)
        self._kept: dict[str, Counter[int]] = defaultdict(Counter)
        self._reported: set[str] = set()

    def add(self, path: str, dropped: Mapping[Hashable, int], kept: Counter[int]) -> None:
        """`dropped` has the value of each row, by something that tells it from other rows."""
        if len(self._dropped[path]) < _MAX_ROWS and len(self._kept[path]) < _MAX_ROWS:
            self._dropped[path] |= dropped
            self._kept[path] += kept

    def take_news(self) -> tuple[str, int] | None:
        """Return, once for each entry, a clause on what the rows have in common, and that value."""
        for path, rows in self._dropped.items():
            if path in self._reported or len(rows) < _FEWEST_ROWS:
                continue
            ((value, count),), kept = Counter(rows.values()).most_common(1), self._kept[path]
            chance = (kept[value] + 1) / (kept.total() + 2)
            if count >= _NEARLY_ALL * len(rows) and chance ** (count - 1) < _CHANCE:
                self._reported.add(path)
                return (
                    f"{count} of the {len(rows)} rows dropped so far have one value in the batch's entry {path}, which "
                    f"may be their class, against {kept[value] / max(kept.total(), 1):.0%} of the rows kept beside them"
                ), value
        return None
