"""Turns what a trace found into a diagnosis."""

import linecache
from dataclasses import replace
from typing import NamedTuple

from surefoot._diagnosis.hints import write_hint
from surefoot._diagnosis.origins import Kind, Origin, Step, Trail
from surefoot._diagnosis.signs import has_infinity
from surefoot._diagnosis.sites import Line, Site
from surefoot._records import Diagnosis, Hop, TensorSummary
from surefoot._records.diagnosis import Cause, Phase

_CONTEXT_LINES = 3


class Finding(NamedTuple):
    """The first harm that a pass did, and the trail that led to it."""

    phase: Phase
    #: Named as in a sentence: "the loss".
    harmed: TensorSummary
    #: The name of the harmed buffer, or of the parameter whose gradient was harmed.
    name: str | None
    trail: Trail


def _culprit(trail: Trail) -> Origin:
    """Return the origin to blame, which for a deliberate infinity is its use as a number."""
    return trail.misuse or trail.origin


def _site(finding: Finding) -> Site | None:
    """Return where the value was made, or for one that was given, where it was first used."""
    origin, steps = _culprit(finding.trail), finding.trail.steps
    return origin.site or (steps[0].site if steps else None)


def harm_clause(harmed: TensorSummary) -> str:
    """Return what is wrong with a tensor, as a clause."""
    verb = "holds" if any(length > 1 for length in harmed.shape) else "is"
    return f"{harmed.name} {verb} {'NaN' if harmed.nan else 'infinity' if verb == 'holds' else 'infinite'}"


def describe(finding: Finding, batch_size: int | None, *, divides_all: bool) -> Diagnosis:
    """Return the diagnosis. Without a `batch_size`, the trail's samples are not to be trusted.

    `divides_all` says that the batch is nothing but its samples.
    """
    origin, samples = _culprit(finding.trail), finding.trail.samples if batch_size else None
    if batch_size == 1:  # a lone sample cannot be told from the model
        samples = None
    is_everywhere = samples is not None and len(samples) == batch_size
    phases: dict[Kind, Phase] = {Kind.INPUT: "input", Kind.STATE: "parameter"}
    phase = phases.get(origin.kind, finding.phase)
    from_forward = origin.kind is Kind.INPUT or bool(origin.site and not origin.site.is_derivative)
    hint, cause = write_hint(origin, leaked=from_forward and finding.phase == "backward")
    facts = origin.facts
    tensors = [*facts.operands.values(), facts.output] if facts else []
    diagnosis = Diagnosis(
        phase=phase,
        path=origin.name if phase == "input" else None,
        tensor={"parameter": origin.name, "input": None}.get(phase, finding.name),
        samples=sorted(samples) if samples and not is_everywhere else None,
        hint=hint,
        harm=harm_clause(finding.harmed),
        cause=cause or _cause(origin, bool(samples) and not is_everywhere, is_everywhere and divides_all),
        reproduced=True,
        spread=tuple(map(_hop, finding.trail.steps)),
        tensors=(*filter(None, tensors), finding.harmed),
    )
    site = _site(finding)
    return _place(diagnosis, site) if site else diagnosis


def _cause(origin: Origin, has_samples: bool, is_batch_cleared: bool) -> Cause | None:
    facts = origin.facts
    is_of_data = facts and facts.uses_batch and not facts.uses_weights and not has_infinity(facts)
    if has_samples or (is_of_data and origin.site and not origin.site.is_derivative):
        return "batch"
    return "model" if is_batch_cleared else None


def _hop(step: Step) -> Hop:
    site = step.site
    phase: Phase = "backward" if site.is_derivative else "forward"
    return Hop(site.op, phase, site.module, site.line.locate() if site.line else None, step.bad, step.total)


def _place(diagnosis: Diagnosis, site: Site) -> Diagnosis:
    diagnosis = replace(diagnosis, op=site.op, module=site.module)
    if (line := site.user or site.library) is None:
        return diagnosis
    return replace(
        diagnosis,
        filename=line.filename,
        lineno=line.lineno,
        function=line.function,
        source=line.locate().source or None,
        context=_context(line),
        library=site.library.locate() if site.library else None,
    )


def _context(line: Line) -> tuple[tuple[int, str], ...]:
    numbers = range(max(1, line.lineno - _CONTEXT_LINES), line.lineno + _CONTEXT_LINES + 1)
    texts = ((number, linecache.getline(line.filename, number)) for number in numbers)
    return tuple((number, text.rstrip()) for number, text in texts if text)
