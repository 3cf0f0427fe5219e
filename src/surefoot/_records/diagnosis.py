"""The explanation of one fault, and its forms as text and as HTML. Users' text stays text in both."""

import re
from dataclasses import dataclass
from html import escape
from typing import Literal

from surefoot._records.explanation import Explanation, as_sentence
from surefoot._records.hint import Hint
from surefoot._records.root_cause import RootCause
from surefoot._records.rows import Row, datasets_of, row_names
from surefoot._records.text import numbered, printable, short_path

Phase = Literal["input", "parameter", "forward", "backward", "optimizer"]
Cause = Literal["batch", "model", "transient"]

_MAX_ROWS_SHOWN, _MAX_ROWS_NAMED = 3, 100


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
    #: How many samples the batch was found to have.
    batch_size: int | None = None
    #: The indices that were passed to the dataset for `samples`, sorted. Never a guess.
    dataset_indices: list[int] | None = None
    rows: tuple[Row, ...] = ()
    #: Where the samples have no dataset index: the batch's number in its loader's pass, and all of its indices.
    batch_number: int | None = None
    batch_indices: list[int] | None = None
    hint: str | None = None
    #: What was harmed, as a clause: "the loss is NaN".
    harm: str | None = None
    cause: Cause | None = None
    #: False when the step was repeated and came out healthy; None when it was not repeated.
    reproduced: bool | None = None
    spread: tuple[Hop, ...] = ()
    tensors: tuple[TensorSummary, ...] = ()

    def __str__(self) -> str:
        """Return the place, the source line, what was computed and the fix, a line each."""
        return as_text(self, None) or _outline(self)

    def _repr_html_(self) -> str:
        """Return the text's content, with the lines around the source and tables of the spread and the tensors."""
        title = _element("strong", f"Fault: {self.harm}") if self.harm else ""
        return f"<div>{title}{as_html(self, None)}</div>"


def as_text(diagnosis: Diagnosis, root_cause: RootCause | None) -> str:
    """Return all that a headline does not say, which may be nothing."""
    lines = []
    # A line inside one of torch's layers only repeats the name of the operation.
    library = [each for each in _library(diagnosis) if not (diagnosis.filename and re.match(r"torch[/\\]", each[0]))]
    for place, source in [(_place(diagnosis), diagnosis.source), *library]:
        if place:
            lines += [place, f"    {source}"] if source else [place]
    return printable("\n".join(lines + _explain(diagnosis, root_cause).lines))


def as_html(diagnosis: Diagnosis, root_cause: RootCause | None) -> str:
    """Return the same, with the lines around the source and tables of the spread and the tensors."""
    parts = []
    if place := _place(diagnosis):
        parts.append(_element("p", place))
        for number, text in diagnosis.context or [(diagnosis.lineno, diagnosis.source or "")]:
            shade = "background:rgba(220,60,60,.2)" if number == diagnosis.lineno else ""
            parts.append(_element("pre", f"{number:>4}  {text}", f"margin:0;{shade}"))
    for place, source in _library(diagnosis):
        parts += [_element("p", place), _element("pre", source)]
    parts += [_element("p", line) for line in _explain(diagnosis, root_cause).lines]
    hops: list[tuple[object, ...]] = [
        (hop.op, hop.module or "", hop.location.source if hop.location else "", f"{hop.bad:,} of {hop.total:,}")
        for hop in diagnosis.spread
    ]
    tensors: list[tuple[object, ...]] = [(t.name, list(t.shape), t.dtype, t.status) for t in diagnosis.tensors]
    parts.append(_table("How it spread", ("operation", "module", "line", "bad values"), hops))
    parts.append(_table("Tensors", ("name", "shape", "dtype", "values"), tensors))
    return "".join(parts)


def module_name(path: str) -> str:
    """Return a module's path as a sentence has it. The layers of a Sequential have only numbers."""
    return f"layer {path}" if re.fullmatch(r"[\d.]+", path) else path


def _outline(diagnosis: Diagnosis) -> str:
    return printable(f"{as_sentence(diagnosis.harm)}.") if diagnosis.harm else "The cause is not known."


def _place(diagnosis: Diagnosis) -> str | None:
    if diagnosis.filename is None:
        return None
    function = f", in {diagnosis.function}" if diagnosis.function else ""
    module = f" ({module_name(diagnosis.module)})" if diagnosis.module else ""
    use = "First used at " if diagnosis.phase in ("input", "parameter") else ""
    return f"{use}{short_path(diagnosis.filename)}:{diagnosis.lineno}{function}{module}"


def _explain(diagnosis: Diagnosis, root_cause: RootCause | None) -> Explanation:
    hint = Hint.of(diagnosis.hint)
    seen = [hint.seen]
    if diagnosis.samples:
        samples = f"{numbered('sample', diagnosis.samples)} of this batch"
        elsewhere = {row.index for row in diagnosis.rows if row.sample is None}
        elsewhere -= {row.index for row in diagnosis.rows if row.sample is not None}  # of another dataset
        here = [index for index in diagnosis.dataset_indices or () if index not in elsewhere]
        rows = here and numbered("dataset row", here)
        if first := hint.seen.removesuffix(".") or as_sentence(diagnosis.harm or ""):
            first = f"{first}, for {rows} ({samples})." if rows else f"{first}, from {samples}."
        else:
            first = f"It came from {rows} ({samples})." if rows else f"It came from {samples}."
        seen = [first + _repeats(diagnosis.rows), *about_rows(diagnosis)]
    elif hint.seen and diagnosis.cause == "model" and diagnosis.phase in ("forward", "backward"):
        seen = [f"{hint.seen} No sample in particular is to blame."]
    return Explanation(tuple(seen), root_cause, hint)


def _repeats(rows: tuple[Row, ...]) -> str:
    worst = max(rows, key=lambda row: row.failures or 0, default=Row())
    if (worst.failures or 0) < 2:
        return ""
    name = "That row" if len({row.key for row in rows}) == 1 else worst.place.capitalize()
    return f" {name} has now failed {worst.failures:,} times."


def about_rows(diagnosis: Diagnosis) -> list[str]:
    """Return what is known of the samples' data besides their dataset indices, a line each."""
    lines, rows = [], diagnosis.rows
    if elsewhere := sorted(row.index for row in rows if row.sample is None and row.index is not None):
        lines.append(f"Another batch of this step failed too, on {numbered('dataset row', elsewhere)}.")
    if diagnosis.batch_indices:
        made_from = numbered("dataset row", diagnosis.batch_indices)
        lines.append(f"The batch was made from {made_from}. Which of them is in which sample is not known.")
    elif diagnosis.batch_number is not None:
        lines.append(f"This is batch {diagnosis.batch_number} of the loader's stream, which gives no dataset index.")
    lines += dict.fromkeys(filter(None, map(str, rows[:_MAX_ROWS_SHOWN])))
    datasets = datasets_of(rows)
    if len(datasets) > 1:
        return [*lines, f"By dataset: {row_names(rows, _MAX_ROWS_NAMED)}."]
    if others := [row for row in rows[_MAX_ROWS_SHOWN:] if row.id is not None or row.stream_position is not None]:
        lines.append(f"The others: {row_names(others, _MAX_ROWS_NAMED)}.")
    # The rows of a Subset that has no name have said as much.
    return lines + [f"Rows are counted in {dataset}." for dataset in datasets if not dataset.startswith("Subset (")]


def _library(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    library = diagnosis.library
    if library is None or (library.filename, library.lineno) == (diagnosis.filename, diagnosis.lineno):
        return []
    return [(f"{short_path(library.filename)}:{library.lineno}, in {library.function}", library.source)]


def _element(tag: str, text: object, style: str = "") -> str:
    return f'<{tag} style="text-align:left;{style}">{escape(printable(str(text)))}</{tag}>'


def _table(title: str, header: tuple[str, ...], rows: list[tuple[object, ...]]) -> str:
    if not rows:
        return ""
    lines = [[_element("th", cell) for cell in header], *([_element("td", c) for c in row] for row in rows)]
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in lines)
    return f"<details><summary>{title}</summary><table>{body}</table></details>"
