"""Finds the tensor over which an error was raised, since a check may reject a value before the loss shows it."""

import linecache
import re
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot._compat.dispatch import Call, is_dense, tensors_in
from surefoot._compat.distribution_checks import failed_check
from surefoot._diagnosis.hints import number
from surefoot._diagnosis.provenance import Producer
from surefoot._diagnosis.sites import public_name
from surefoot._records import Hint
from surefoot._tensors.scan import has_nan, is_finite

_MAX_SUSPECTS = 4
_MENTIONS_NAN = re.compile(r"\b(nans?|infs?|infinity|(in|non)?finite)\b", re.IGNORECASE)
_PROBABILITY, _NOT_NEGATIVE = "between 0 and 1", "at least 0"
_TESTS: dict[str, Callable[[Tensor], Tensor]] = {
    _PROBABILITY: lambda x: (x >= 0) & (x <= 1),
    _NOT_NEGATIVE: lambda x: x >= 0,
    "finite and at least 0, with a positive sum": lambda x: (x >= 0) & x.isfinite() & (x != 0).any(-1, keepdim=True),
}
#: What each kernel requires of its arguments.
_REQUIREMENTS = {
    "binary_cross_entropy": {"self": _PROBABILITY, "target": _PROBABILITY},
    "bernoulli": {"self": _PROBABILITY, "p": _PROBABILITY},
    "multinomial": {"self": "finite and at least 0, with a positive sum"},
    "normal": {"std": _NOT_NEGATIVE},
    "poisson": {"self": _NOT_NEGATIVE},
}


class InvalidArgument(NamedTuple):
    """A tensor that an operation or a distribution rejects, because of the `invalid` elements."""

    op: str
    name: str
    tensor: Tensor
    invalid: Tensor
    #: Completes "It must be ...".
    requirement: str

    def hint(self, producer: Producer) -> Hint:
        """Explain values that are finite, or are a deliberate infinity."""
        values = self.tensor[self.invalid]
        where = (
            f"in {len(values):,} of {self.tensor.numel():,} values" if self.tensor.numel() > 1 else "in its one value"
        )
        source = f", which is {producer.name}" if producer.name else ""
        seen = f"{self.op} was given {number(values[0].item())} {where} of its {self.name}{source}."
        explanation, fix = self._advice(values, producer)
        return Hint(seen, f"It must be {self.requirement}. {explanation}".strip(), fix)

    def _advice(self, values: Tensor, producer: Producer) -> tuple[str, str]:
        """Return a further explanation, which may be empty, and the fix."""
        if self.name in ("scale", "std"):
            if (values < 0).any():
                explanation = "A standard deviation or scale cannot be negative, and nothing keeps this one positive."
                return explanation, "learn or predict its logarithm and take exp, or apply softplus."
            underflow = f"The {producer.op} that made it underflowed." if producer.op in ("exp", "softplus") else ""
            return underflow, "clamp the standard deviation or scale to a small positive value."
        if self.op == "binary_cross_entropy":
            if self.name == "target":
                return "", "correct or mask these labels. This loss has no ignore_index."
            return "", "if these are logits, use binary_cross_entropy_with_logits; if not, clamp them."
        if self.name == "value":
            return "That is the distribution's support.", "correct or clamp these values, or use another distribution."
        if self.op == "multinomial" or self.name == "probs":
            if not values.any():
                return "A whole row is zero, as when every choice is masked.", "leave at least one choice possible."
            return "", "if these are logits, apply softmax or sigmoid first; a distribution takes them as logits=."
        return "", "constrain it, with softplus, sigmoid or clamp."


class InvalidArgumentError(RuntimeError):
    """Raised in place of a kernel's own check, which on CUDA is an assertion that ends the process."""

    def __init__(self, argument: InvalidArgument) -> None:
        super().__init__(f"All elements of the {argument.name} of {argument.op} should be {argument.requirement}.")
        self.argument = argument


def check_arguments(call: Call) -> None:
    """Raise if a kernel would reject the values that it is about to be given."""
    for name, requirement in _REQUIREMENTS.get(call.op.name, {}).items():
        tensor = call.named.get(name)
        is_output = name == "self" and "p" in call.op.arguments  # it only gives the shape
        if isinstance(tensor, Tensor) and is_dense(tensor) and not is_output:
            invalid = ~_TESTS[requirement](tensor)
            if invalid.any():
                label = "input" if name == "self" else name
                raise InvalidArgumentError(InvalidArgument(call.op.name, label, tensor, invalid, requirement))


def invalid_argument(error: Exception) -> InvalidArgument | None:
    """Return the argument that a kernel's check or one of torch.distributions' rejected, if that is the error."""
    if isinstance(error, InvalidArgumentError):
        return error.argument
    if (check := failed_check(error)) is None:
        return None
    distribution, name, tensor, constraint = check
    invalid = ~constraint.check(tensor)  # has no event dimensions
    invalid = invalid.reshape(*invalid.shape, *[1] * (tensor.dim() - invalid.dim()))
    invalid, tensor = torch.broadcast_tensors(invalid, tensor)
    return InvalidArgument(type(distribution).__name__, name, tensor, invalid, _in_words(constraint))


def _in_words(constraint: object) -> str:
    constraint = getattr(constraint, "base_constraint", constraint)
    kind = type(constraint).__name__.lstrip("_")
    phrases = {"GreaterThan": "greater than {lower_bound}", "GreaterThanEq": "at least {lower_bound}"}
    phrases |= {"Interval": "between {lower_bound} and {upper_bound}", "Boolean": "0 or 1"}
    phrases |= {"IntegerInterval": "an integer from {lower_bound} to {upper_bound}"}
    phrases |= {"Simplex": "at least 0, with a sum of 1", "PositiveDefinite": "positive definite"}
    bounds = {name: f"{v:g}" if isinstance(v, (int, float)) else f"its {name}" for name, v in vars(constraint).items()}
    return phrases[kind].format(**bounds) if kind in phrases else f"within the constraint {kind}"


def checked_tensors(error: Exception) -> list[tuple[str, Tensor]]:
    """Return the tensors whose non-finite values any other error may be about, each named as in a sentence.

    An error that could have another cause is about none, so that a harmless NaN nearby does not hide it.
    """
    if not (stack := list(traceback.walk_tb(error.__traceback__))):
        return []
    frame, lineno = stack[-1]
    variables, is_explicit = frame.f_locals, bool(_MENTIONS_NAN.search(str(error)))
    if call := next((outer.f_locals["self"] for outer, _ in stack if outer.f_code is Call.run.__code__), None):
        named = [(f"an argument of {public_name(call.op.name)}", tensor) for tensor in call.inputs()]
    else:
        line = linecache.getline(frame.f_code.co_filename, lineno)
        checked = re.findall(r"\w+", line) if isinstance(error, AssertionError) else []
        is_explicit |= bool(checked) and bool(re.search("isfinite|isinf", line))
        # The latest variable is the likeliest one to have been checked.
        names = [*checked, *reversed(list(variables))] if is_explicit else checked
        named = [(f"the variable {name}", tensor) for name in names for tensor in tensors_in(variables.get(name))]
    return [(what, tensor) for what, tensor in named if is_dense(tensor) and (is_explicit or tensor.isnan().any())]


def suspects_of(error: Exception) -> list[Tensor] | None:
    """Return the non-finite tensors in an error's frames, innermost first, or None if no bad value is in sight."""
    # After an error of the device, such as running out of memory, neither a scan nor a replay is safe.
    if isinstance(error, (torch.OutOfMemoryError, StopIteration)) or "CUDA" in str(error):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    tensors = [t for frame in reversed(frames) for value in list(frame.f_locals.values()) for t in tensors_in(value)]
    tensors = list({id(tensor): tensor for tensor in tensors if is_dense(tensor)}.values())
    suspects = [tensor for tensor in tensors if has_nan(tensor) or (tensor.numel() == 1 and not is_finite(tensor))]
    return suspects[:_MAX_SUSPECTS] if suspects or rejects_a_value(error) else None


def rejects_a_value(error: Exception) -> bool:
    """Return whether an error is about a value, as those of torch.distributions and binary_cross_entropy are."""
    return bool(_MENTIONS_NAN.search(str(error)) or _PROBABILITY in str(error) or invalid_argument(error))
