"""Tests of an operation's facts, by which the mechanism of a bad value is recognised."""

import math
import re
from collections.abc import Callable

import torch

from surefoot._diagnosis.facts import Facts
from surefoot._diagnosis.wording import magnitude

Test = Callable[[Facts], bool]


def always(facts: Facts) -> bool:
    return True


def is_zero(argument: str, made_by: str = ".*") -> Test:
    return lambda f: f.value(argument) == 0 and bool(re.fullmatch(made_by, f.makers.get(argument, "")))


def is_negative(facts: Facts) -> bool:
    return facts.value("self") < 0


def has_zero(facts: Facts) -> bool:
    """Whether a derivative divided by zero, or raised zero to a negative power."""
    return facts.value("other" if facts.op == "div" else "self") == 0


def has_infinity(facts: Facts) -> bool:
    return any(summary.posinf or summary.neginf for summary in facts.operands.values()) or any(
        math.isinf(facts.value(name)) for name in facts.values
    )


def turns_infinity(facts: Facts) -> bool:
    return math.isnan(facts.result) and has_infinity(facts)


def reduces_at_most(count: int) -> Test:
    return lambda f: "self" in f.operands and math.prod(f.operands["self"].shape) <= count * f.total


def ignores_all(facts: Facts) -> bool:
    target = facts.operands["target"]
    return target.minimum is None or target.minimum == target.maximum == facts.value("ignore_index")


def has_negative_variance(facts: Facts) -> bool:
    return "running_var" in facts.operands and (facts.operands["running_var"].minimum or 0) < 0


def overflows(facts: Facts) -> bool:
    """Whether the operands are large enough for their products and sums to leave the dtype's range."""
    sizes = [magnitude(summary) for summary in facts.operands.values()]
    sizes += [abs(value) for value in facts.values.values() if isinstance(value, float)]
    terms = max((math.prod(summary.shape) for summary in facts.operands.values()), default=1)
    reach = math.sqrt(torch.finfo(facts.dtype).max / max(terms, 1))
    return not has_infinity(facts) and max(sizes, default=0) >= reach


def in_half(test: Test) -> Test:
    return lambda facts: facts.dtype is torch.float16 and test(facts)


def is_infinite(facts: Facts) -> bool:
    return math.isinf(facts.result) and not has_infinity(facts)


def has_mask(facts: Facts) -> bool:
    return any(summary.neginf for summary in facts.operands.values())
