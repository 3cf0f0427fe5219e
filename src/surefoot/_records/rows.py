"""The data behind a sample, and how it is named in text."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Row:
    """What is known of the data behind one sample."""

    #: None for a row of another rank or micro-batch of the same step.
    sample: int | None = None
    #: The dataset that the numbers below count in: "train_set (ImageFolder, 50,000 rows)".
    dataset: str | None = None
    #: The index that was passed to the dataset, and the one that a Subset passed on.
    index: int | None = None
    base_index: int | None = None
    #: For an IterableDataset, how many items it had yielded before this one.
    stream_position: int | None = None
    #: Where neither is known: the batch's number in its loader's pass, and the place in that batch.
    batch_number: int | None = None
    batch_position: int | None = None
    #: The value of its id column.
    id: int | str | None = None
    #: Its id, file name, text or decoded tokens.
    preview: str | None = None
    #: How many steps it has spoiled, this one included.
    failures: int | None = None

    @property
    def key(self) -> Hashable:
        """What is the same each time that this row fails. A shuffled stream has other items at the same place."""
        if self.index is not None:
            return self.dataset, self.index
        return self.dataset, self.stream_position, self.batch_number, self.batch_position, self.id

    @property
    def place(self) -> str:
        """Where it is in its dataset: "row 5", "item 21" of a stream, or "sample 1 of batch 7"."""
        if self.index is not None:
            return f"row {self.index}"
        if self.stream_position is not None:
            return f"item {self.stream_position}"
        if self.batch_number is not None:
            return f"sample {self.batch_position} of batch {self.batch_number}"
        return "an unknown row"

    def __str__(self) -> str:
        """Return what the index alone does not say, which may be nothing."""
        text = f"Sample {self.sample}" if self.index is None else f"Row {self.index}"
        if self.index is None and self.sample is None:
            text = self.place.capitalize()
        elif self.base_index is not None:
            text += f" of the Subset is row {self.base_index} of the dataset underneath"
        elif self.stream_position is not None:
            text += f" is item {self.stream_position} of the stream"
        elif not self.preview:
            return ""
        return f"{text}: {self.preview}" if self.preview else f"{text}."


def datasets_of(rows: Iterable[Row]) -> list[str]:
    """Return the rows' datasets, each once."""
    return list(dict.fromkeys(row.dataset for row in rows if row.dataset))


def row_names(rows: Sequence[Row], limit: int, *, with_failures: bool = False) -> str:
    """Return "row 4711 (id 'a7'); row 12", with each row's dataset if they have several."""
    has_several = len(datasets_of(rows)) > 1
    names = []
    for row in rows[:limit]:
        name = row.place if row.id is None else f"{row.place} (id {row.id!r})"
        name += f" of {row.dataset}" if has_several and row.dataset else ""
        names.append(f"{name}, {times(row.failures or 1)}" if with_failures else name)
    more = len(rows) - limit
    return "; ".join(names) + (f"; and {more:,} more row{'s' * (more > 1)}" if more > 0 else "")


def row_counts(rows: Iterable[Row], limit: int = 5) -> str:
    """Return "row 4711, 7 times; row 12, once", the most frequent first."""
    return row_names(most_frequent_first(rows), limit, with_failures=True)


def most_frequent_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -(row.failures or 0))


def times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
