"""Writes a hint: a line that says what was computed, and a line with the explanation and the fix, if known."""

import math
import re
from pathlib import Path

import torch

from surefoot._diagnosis.hint_rules import (
    BACKWARD_RULES,
    FORWARD_RULES,
    HintRule,
    has_no_labels,
    logs_zero_probability,
    logs_zeros_of_batch,
)
from surefoot._diagnosis.provenance import Kind, OpRecord, Origin
from surefoot._diagnosis.sites import Line, Site, public_name
from surefoot._records import Hint, TensorSummary
from surefoot._records.diagnosis import Cause
from surefoot._records.explanation import as_sentence
from surefoot._records.hint import Mechanism
from surefoot._tensors.layouts import dtype_name

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "remainder": "%", "floor_divide": "//"}
_MAX_ROWS_SHOWN = 5
CORRECT_THE_DATA = (
    "correct or remove these rows in the dataset, or fill in such values when loading it. Multiplying by a mask does "
    "not remove them."
)
_RESET = "reset its bad values where it is passed on, as in state = state.detach().nan_to_num(0, 0, 0)."


def write_hint(origin: Origin, *, only_in_gradient: bool) -> tuple[Hint, Cause | None]:
    """Return the hint, and the cause where the mechanism alone settles it.

    `only_in_gradient` says that a value of the forward pass was kept out of the loss, and harmed a gradient.
    """
    record, site = origin.record, origin.site
    if record is None:
        seen = "An infinity that was written here reached the result unchanged."
        return Hint(seen, fix="use a finite value.", mechanism="nonfinite_constant"), None
    if origin.kind is Kind.UNTRACED:
        return _untraced(origin, record), None
    hint, cause = _preexisting(origin, record) if site is None else _by_rule(record, site)
    explanation = hint.explanation
    if only_in_gradient:
        explanation = (
            f"The loss stayed finite, but the backward pass still uses this value, and 0 * {number(record.result)} "
            f"is NaN: masking afterwards, as with torch.where, does not help. {explanation}"
        ).strip()
    return Hint(hint.seen, explanation, hint.fix, hint.mechanism), cause


def _by_rule(record: OpRecord, site: Site) -> tuple[Hint, Cause | None]:
    seen, mechanism = _computed(record, site), _mechanism(record)
    if rule := _find_rule(record, site):
        explanation = rule.explanation.format(limit=dtype_limit(record.dtype), divisor=record.producer("other").name)
        return Hint(seen, explanation, _fix(rule, site), mechanism), rule.cause
    if mechanism == "nonfinite_constant":
        explanation = "The operation was given a Python number that is not finite."
        return Hint(seen, explanation, "check where that number is computed.", mechanism), None
    return Hint(seen, mechanism=mechanism), None


def _mechanism(record: OpRecord) -> Mechanism | None:
    if has_no_labels(record):
        return "no_labels"
    if logs_zeros_of_batch(record):
        return "zeros_in_batch"
    if logs_zero_probability(record):
        return "zero_probability"
    is_given = _formula(record) and not all(map(math.isfinite, _numbers(record)))
    return "nonfinite_constant" if is_given and not any(operand.bad for operand in record.operands.values()) else None


def _find_rule(record: OpRecord, site: Site) -> HintRule | None:
    is_builtin_derivative = site.is_derivative and not site.handwritten
    name, rules = (site.op, BACKWARD_RULES) if is_builtin_derivative else (public_name(record.op), FORWARD_RULES)
    return next((rule for rule in rules if re.fullmatch(rule.op, name) and rule.test(record)), None)


def _fix(rule: HintRule, site: Site) -> str:
    # torch's functions pass the caller's arguments on, so a fix to the call applies to them too.
    is_out_of_reach = site.library and (rule.edits == "formula" or (rule.edits == "call" and site.line == site.library))
    if is_out_of_reach:
        return "this line is inside a library, so correct the data or the settings that it is given."
    return rule.fix


def _status(record: OpRecord) -> str:
    return f"{record.output.status if record.output else record.bad} among its {record.total:,} values"


def input_phrase(path: str | None, written: str | None) -> str:
    if path and written not in (None, path, path.partition(".")[0]):
        return f"the input {written}"
    return f"the batch's entry {path}" if path else "the batch"


def _preexisting(origin: Origin, record: OpRecord) -> tuple[Hint, Cause | None]:
    """Return the hint and the cause for values that the step started from."""
    if origin.is_carried:
        seen = f"{origin.written or origin.name}, which is carried over from an earlier step, has {_status(record)}."
        explanation = (
            "Like an RNN's hidden state, it goes into each later step, so good samples fail until it is reset."
        )
        cause: Cause = "batch" if origin.kind is Kind.INPUT else "model"
        return Hint(seen, explanation, _RESET, "carried_state"), cause
    if origin.kind is Kind.INPUT:
        seen = f"{as_sentence(input_phrase(origin.name, origin.written))} arrived with {_status(record)}."
        return Hint(seen, fix=CORRECT_THE_DATA), "batch"
    if origin.name is None:
        seen = f"A tensor that is not from the batch, the model or a traced operation has {_status(record)}."
        explanation = (
            "It may be kept from an earlier step, as a hidden state or a queue is, or come from another thread."
        )
        return Hint(seen, explanation, f"if the loop keeps it, {_RESET}"), None
    seen = f"{origin.name} had {_status(record)} before this step"
    mechanism: Mechanism | None = "bad_weights"
    if origin.attribute:
        explanation, mechanism = "It is a module's attribute, which skipping a step does not restore.", None
        fix = f"check how it is computed. If it is a state that is carried from step to step, {_RESET}"
    elif rows := origin.rows:
        ids = ", ".join(map(str, rows[:_MAX_ROWS_SHOWN])) + (", ..." if len(rows) > _MAX_ROWS_SHOWN else "")
        index = "position" if re.search("pos_|position|wpe", origin.name) else "token id"
        seen += f", in the row of {index} {ids}" if len(rows) == 1 else f", in the rows of {index}s {ids}"
        explanation = (
            "Every input that looks up such an embedding row fails, as does an output layer tied to the table."
        )
        fix = "initialise the row, for example to the mean of the finite rows."
    elif origin.name.endswith(".grad"):
        explanation, fix = "An earlier backward pass left it there.", "call zero_grad() before accumulating."
        mechanism = None
    elif "running_" in origin.name:
        explanation = "An earlier batch corrupted these running statistics."
        fix = "load an earlier checkpoint, or call reset_running_stats()."
    else:
        explanation = "Skipping will not help."
        fix = "load an earlier checkpoint, or at the first step, initialise it."
    return Hint(f"{seen}.", explanation, fix, mechanism), "model"


def _untraced(origin: Origin, record: OpRecord) -> Hint:
    line = origin.site and origin.site.line
    tensor = f"The tensor allocated at {_place(line)}," if line else "A tensor"
    explanation = (
        "The operation is unknown. Triton kernels, extensions that bypass PyTorch's dispatcher, and code on other "
        "threads cannot be traced."
    )
    if earlier := origin.earlier:
        line = earlier.site and earlier.site.line
        what = input_phrase(earlier.name, earlier.written) if earlier.kind is Kind.INPUT else earlier.name
        what = what or (line and _place(line))
        explanation += (
            f" That code may only have passed on the non-finite values from {what or 'an earlier operation'}."
        )
    fix = "run the step with plain PyTorch operations on one thread, to find the line."
    return Hint(f"{tensor} has {_status(record)}, which no traced operation wrote.", explanation, fix)


def _place(line: Line) -> str:
    return f"{Path(line.filename).name}:{line.lineno}, in {line.function}"


def _computed(record: OpRecord, site: Site) -> str:
    op, result = public_name(record.op), number(record.result)
    where = f"in {record.bad:,} of {record.total:,} values" if record.total > 1 else "in its one value"
    if formula := _formula(record):
        seen = f"{op} computed {formula} = {result} {where}."
    else:
        operands = "; ".join(map(_extent, record.operands.values()))
        seen = f"{op} gave {result} {where}" + (f", given {operands}." if operands else ".")
    if line := site.handwritten:
        return f"At {_place(line)}, {seen}"
    return f"In the derivative, {seen}" if site.is_derivative else seen


def _formula(record: OpRecord) -> str | None:
    """Return an elementwise operation on its first bad element, as it would be written."""
    if not record.operands or not record.operands.keys() <= record.values.keys():
        return None
    values = _numbers(record)
    numbers = [number(value) for value in values]
    if record.op in ("_to_copy", "copy"):
        return f"{dtype_name(record.dtype)}({numbers[-1]})"
    if record.op in _SIGNS and len(numbers) > 1 and math.isnan(record.value("alpha")):
        left = f"({numbers[0]})" if record.op == "pow" and values[0] < 0 else numbers[0]
        return f"{left} {_SIGNS[record.op]} {numbers[1]}"
    return f"{public_name(record.op)}({', '.join(numbers)})"


def _numbers(record: OpRecord) -> list[float]:
    return [record.value(name) for name, value in record.values.items() if not isinstance(value, (str, bool))]


def number(value: float) -> str:
    """Return a number in four digits, or in more if that would round it to 1, where many domains end."""
    if math.isnan(value):
        return "NaN"
    return f"{value + 0:.{9 if 0 < abs(abs(value) - 1) < 1e-3 else 4}g}"


def dtype_limit(dtype: torch.dtype) -> str:
    """Return a phrase for the largest value of a dtype."""
    return f"the largest {dtype_name(dtype)}, {torch.finfo(dtype).max:.5g}"


def _extent(summary: TensorSummary) -> str:
    """Return an operand's name, shape and range."""
    parts = [] if summary.bad == 0 else [summary.status]
    if summary.minimum is not None and summary.maximum is not None:
        low, high = number(summary.minimum), number(summary.maximum)
        parts.insert(0, f"all {low}" if low == high else f"from {low} to {high}")
    return f"{summary.name} {list(summary.shape)} {' with '.join(parts) or 'empty'}"


def harm_clause(harmed: TensorSummary) -> str:
    """Return what is wrong with a tensor, as a clause."""
    verb = "holds" if any(length > 1 for length in harmed.shape) else "is"
    return f"{harmed.name} {verb} {'NaN' if harmed.nan else 'infinity' if verb == 'holds' else 'infinite'}"
