"""The cause of a NaN or an infinity that spoils no update, and so is worth no experiment."""

from surefoot._checks.causes import computation, data, state
from surefoot._checks.evidence import Evidence
from surefoot._records import RootCause
from surefoot._records.explanation import as_sentence


def evident_cause(e: Evidence) -> RootCause | None:
    if cause := state.carried_state(e) or data.nonfinite_input(e) or data.no_labels(e) or state.bad_weights(e):
        return cause
    hint = e.hint
    if e.diagnosis.phase != "forward" or not (hint.explanation and hint.fix) or hint.mechanism == "nonfinite_constant":
        return None
    if computation.has_huge_operand(e.diagnosis):
        return None
    return RootCause(
        kind="precision" if "float16" in hint.explanation else "unsafe_op",
        evidence=hint.explanation,
        fix=as_sentence(hint.fix),
    )
