"""Causes that lie in the batch."""

import math

from surefoot._checks.evidence import Evidence
from surefoot._checks.wording import sentences
from surefoot._diagnosis import CORRECT_THE_DATA
from surefoot._records import RootCause
from surefoot._records.explanation import as_sentence

_CONSTANT_OPS = ("tensor", "full", "fill", "index_put")


def nonfinite_input(e: Evidence) -> RootCause | None:
    # A loop that makes its own data may write the NaN itself.
    is_written = e.diagnosis.op in _CONSTANT_OPS and not e.diagnosis.module
    if not (e.diagnosis.phase == "input" or is_written) or e.diagnosis.cause == "model":
        return None
    name = e.input_name(e.diagnosis.path or "") or "the batch"
    name = f"entry {name} of the batch" if name[0].isdigit() else name
    return RootCause(
        kind="bad_data",
        evidence=f"The data is bad: {name} was not finite before the model saw it.",
        fix=as_sentence(CORRECT_THE_DATA),
        confirmed=bool(e.diagnosis.reproduced),
    )


def no_labels(e: Evidence) -> RootCause | None:
    if e.hint.mechanism != "no_labels":
        return None
    return RootCause(
        kind="bad_data",
        evidence="The batch has no label to learn from.",
        fix="Remove the rows that have no label, or raise the length at which they are cut off.",
        confirmed=bool(e.diagnosis.reproduced),
    )


def outlier(e: Evidence) -> RootCause | None:
    if not e.outlier:
        return None
    return RootCause(
        kind="bad_data",
        evidence=sentences(
            f"The batch of step {e.shown(e.metrics.step)} has an outlier.", e.outlier, e.on_good_batches
        ),
        fix="Look for a code for missing values, a wrong unit or a corrupt record, and correct or remove that row.",
        confirmed=e.weights_fail is False,
    )


def bad_batch(e: Evidence) -> RootCause | None:
    if e.is_fault or not e.batch:
        return None
    if e.finding.kind == "spike" and e.is_exact and (e.own_loss or math.inf) - e.trend.best <= 0.1 * e.own_rise:
        return None  # the batch is ordinary in a replay
    earlier = e.rise_on_earlier_weights
    return RootCause(
        kind="bad_data",
        evidence=sentences(
            "The data has changed." if e.finding.kind == "divergence" else None,
            f"The batch of step {e.shown(e.metrics.step)} is unlike the earlier ones: its loss is "
            f"{e.batch.loss:.4g}, where {e.trend.best:.4g} is usual"
            f"{'' if earlier is None else ', and it is high on earlier weights too'}.",
            None if e.weights_fail else e.on_good_batches,
        ),
        fix="Check the labels and the preprocessing of this part of the data. If the change is intended, call "
        "guard.reset_detector() where it starts.",
        confirmed=e.is_exact,
    )
