"""Says what was computed, from the operands that were seen, and on a second line the usual cure."""

import math
from pathlib import Path

from surefoot._diagnosis.cures import find_cure
from surefoot._diagnosis.facts import Facts
from surefoot._diagnosis.origins import Kind, Origin
from surefoot._diagnosis.sites import Site, public_name
from surefoot._diagnosis.wording import extent, number
from surefoot._records.diagnosis import Cause
from surefoot._tensors.layouts import dtype_name

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "remainder": "%", "floor_divide": "//"}
_LEAK = (
    "The loss stayed finite, but the backward pass still meets this value, and 0 * {value} is NaN: masking "
    "afterwards, as with torch.where, does not help."
)


def write_hint(origin: Origin, *, leaked: bool) -> tuple[str | None, Cause | None]:
    """Return the hint, and the cause where the mechanism alone settles it.

    `leaked` says that the value was kept out of the loss, and harmed only a gradient.
    """
    facts, site = origin.facts, origin.site
    if facts is None:
        if origin.kind is Kind.DELIBERATE:
            return "An infinity that was written here reached the result as it is.\nUse a finite value.", None
        return "The value is a Python number, which no traced operation made.", None
    cure: str | None
    cause: Cause | None
    if site is None:
        seen, cure, cause = _given(origin, facts)
    else:
        seen, (cure, cause) = _computed(facts, site), find_cure(facts, site)
    if leaked:
        cure = f"{_LEAK.format(value=number(facts.result))} {cure or ''}".strip()
    return "\n".join(filter(None, (seen, cure))), cause


def _given(origin: Origin, facts: Facts) -> tuple[str, str, Cause]:
    status = f"{facts.output.status if facts.output else facts.bad} among its {facts.total:,} values"
    if origin.kind is Kind.INPUT:
        place = f"The batch's entry {origin.name}" if origin.name else "The batch"
        cure = "Fill in or drop such values when loading the data. Multiplying by a mask keeps them."
        return f"{place} arrived with {status}.", cure, "batch"
    if origin.name is None:
        seen = f"A tensor that is neither the batch's nor the model's had {status} before this step."
        return seen, "Look at what is carried over between steps, such as a hidden state or a queue.", "model"
    if origin.name.endswith(".grad"):
        cure = "An earlier backward pass left it there. Call zero_grad() before accumulating."
    elif "running_" in origin.name:
        cure = "An earlier batch spoiled these statistics. Load an earlier checkpoint or reset_running_stats()."
    else:
        cure = "No batch can cure that. Load an earlier checkpoint, or if this is the first step, initialise it."
    return f"{origin.name} had {status} before this step.", cure, "model"


def _computed(facts: Facts, site: Site) -> str:
    op, result = public_name(facts.op), number(facts.result)
    where = f"in {facts.bad:,} of {facts.total:,} values" if facts.total > 1 else "in its one value"
    if formula := _formula(facts):
        seen = f"{op} computed {formula} = {result} {where}."
    else:
        operands = "; ".join(map(extent, facts.operands.values()))
        seen = f"{op} gave {result} {where}" + (f", given {operands}." if operands else ".")
    if line := site.handwritten:
        return f"At {Path(line.filename).name}:{line.lineno}, in {line.function}, {seen}"
    return f"In the derivative, {seen}" if site.is_derivative else seen


def _formula(facts: Facts) -> str | None:
    """Return an elementwise operation on its first bad element, as it would be written."""
    if not facts.operands or not facts.operands.keys() <= facts.values.keys():
        return None
    values = [facts.value(name) for name in facts.values if not isinstance(facts.values[name], (str, bool))]
    numbers = [number(value) for value in values]
    if facts.op in ("_to_copy", "copy"):
        return f"{dtype_name(facts.dtype)}({numbers[-1]})"
    if facts.op in _SIGNS and len(numbers) > 1 and math.isnan(facts.value("alpha")):
        left = f"({numbers[0]})" if facts.op == "pow" and values[0] < 0 else numbers[0]
        return f"{left} {_SIGNS[facts.op]} {numbers[1]}"
    return f"{public_name(facts.op)}({', '.join(numbers)})"
