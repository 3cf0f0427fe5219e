"""A diagnosis as plain text, and as HTML for notebooks. Names and source lines stay text in both."""

from html import escape
from typing import TYPE_CHECKING

from surefoot._records.paths import short_path
from surefoot._records.text import printable

if TYPE_CHECKING:
    from surefoot._records.diagnosis import Diagnosis

_MAX_SAMPLES_SHOWN = 10


def _place(diagnosis: "Diagnosis") -> str | None:
    if diagnosis.filename is None:
        return None
    function = f", in {diagnosis.function}" if diagnosis.function else ""
    module = f" ({diagnosis.module})" if diagnosis.module else ""
    use = "First used at " if diagnosis.phase in ("input", "parameter") else ""
    return f"{use}{short_path(diagnosis.filename)}:{diagnosis.lineno}{function}{module}"


def _samples(samples: list[int]) -> str:
    names = [str(sample) for sample in samples[:_MAX_SAMPLES_SHOWN]]
    if len(samples) > _MAX_SAMPLES_SHOWN:
        names.append(f"{len(samples) - _MAX_SAMPLES_SHOWN:,} more")
    return f"sample {names[0]}" if len(names) == 1 else f"samples {', '.join(names[:-1])} and {names[-1]}"


def _sentences(diagnosis: "Diagnosis") -> list[str]:
    """Return what was computed, from which samples, and the cure."""
    sentences = (diagnosis.hint or "").splitlines()
    if not sentences and diagnosis.harm:
        sentences = [f"{diagnosis.harm[0].upper()}{diagnosis.harm[1:]}."]
    if diagnosis.samples:
        source = f"from {_samples(diagnosis.samples)} of this batch."
        sentences[:1] = [f"{sentences[0].removesuffix('.')}, {source}" if sentences else f"It came {source}"]
    elif diagnosis.cause == "model" and diagnosis.phase in ("forward", "backward"):
        sentences.insert(1, "No sample in particular is to blame: look at the model's code or its weights.")
    return sentences or ["The cause is not known."]


def _library(diagnosis: "Diagnosis") -> list[tuple[str, str]]:
    library = diagnosis.library
    if library is None or (library.filename, library.lineno) == (diagnosis.filename, diagnosis.lineno):
        return []
    return [(f"{short_path(library.filename)}:{library.lineno}, in {library.function}", library.source)]


def as_text(diagnosis: "Diagnosis") -> str:
    """Return the place, the source line, what was computed and the cure, a line each."""
    lines = []
    for place, source in [(_place(diagnosis), diagnosis.source), *_library(diagnosis)]:
        if place:
            lines += [place, f"    {source}"] if source else [place]
    return printable("\n".join(lines + _sentences(diagnosis)))


def _element(tag: str, text: object, style: str = "") -> str:
    return f'<{tag} style="text-align:left;{style}">{escape(printable(str(text)))}</{tag}>'


def _table(title: str, header: tuple[str, ...], rows: list[tuple[object, ...]]) -> str:
    if not rows:
        return ""
    lines = [[_element("th", cell) for cell in header], *([_element("td", c) for c in row] for row in rows)]
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in lines)
    return f"<details><summary>{title}</summary><table>{body}</table></details>"


def as_html(diagnosis: "Diagnosis") -> str:
    """Return the text's content, with the lines around the source and tables of the spread and the tensors."""
    parts = [_element("strong", f"Fault: {diagnosis.harm}")] if diagnosis.harm else []
    if place := _place(diagnosis):
        parts.append(_element("p", place))
        for number, text in diagnosis.context or [(diagnosis.lineno, diagnosis.source or "")]:
            shade = "background:rgba(220,60,60,.2)" if number == diagnosis.lineno else ""
            parts.append(_element("pre", f"{number:>4}  {text}", f"margin:0;{shade}"))
    for place, source in _library(diagnosis):
        parts += [_element("p", place), _element("pre", source)]
    parts += [_element("p", sentence) for sentence in _sentences(diagnosis)]
    hops: list[tuple[object, ...]] = [
        (
            hop.op,
            hop.module or "",
            hop.location.source if hop.location else "",
            f"{hop.bad:,} of {hop.total:,}",
        )
        for hop in diagnosis.spread
    ]
    tensors: list[tuple[object, ...]] = [(t.name, list(t.shape), t.dtype, t.status) for t in diagnosis.tensors]
    parts.append(_table("How it spread", ("operation", "module", "line", "bad values"), hops))
    parts.append(_table("Tensors", ("name", "shape", "dtype", "values"), tensors))
    return f"<div>{''.join(parts)}</div>"
