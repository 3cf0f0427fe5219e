"""Finds the tensor over which an error was raised, since a check may reject a value before the loss shows it."""

import traceback

import torch
from torch import Tensor

from surefoot._compat.dispatch import Call, is_dense
from surefoot._compat.distribution_checks import failed_check
from surefoot._diagnosis.hints import number
from surefoot._diagnosis.provenance import Producer
from surefoot._diagnosis.sites import public_name
from surefoot._diagnosis.suspects import may_reject_a_value, names_a_bad_value, suspects_of
from surefoot._records import Hint
from surefoot._replay.kernel_checks import InvalidArgument, InvalidArgumentError


def hint_for(argument: InvalidArgument, producer: Producer) -> Hint:
    """Explain values that are finite, or are a deliberate infinity."""
    values = argument.tensor[argument.invalid]
    where = (
        f"in {len(values):,} of {argument.tensor.numel():,} values"
        if argument.tensor.numel() > 1
        else "in its one value"
    )
    source = f", which is {producer.name}" if producer.name else ""
    seen = f"{argument.op} was given {number(values[0].item())} {where} of its {argument.name}{source}."
    explanation, fix = _advice(argument, values, producer)
    return Hint(seen, f"It must be {argument.requirement}. {explanation}".strip(), fix)


def _advice(argument: InvalidArgument, values: Tensor, producer: Producer) -> tuple[str, str]:
    """Return a further explanation, which may be empty, and the fix."""
    if argument.name in ("scale", "std"):
        if (values < 0).any():
            explanation = "A standard deviation or scale cannot be negative, and nothing keeps this one positive."
            return explanation, "learn or predict its logarithm and take exp, or apply softplus."
        underflow = f"The {producer.op} that made it underflowed." if producer.op in ("exp", "softplus") else ""
        return underflow, "clamp the standard deviation or scale to a small positive value."
    if argument.op == "binary_cross_entropy":
        if argument.name == "target":
            return "", "correct or mask these labels. This loss has no ignore_index."
        return "", "if these are logits, use binary_cross_entropy_with_logits; if not, clamp them."
    if argument.name == "value":
        return "That is the distribution's support.", "correct or clamp these values, or use another distribution."
    if argument.op == "multinomial" or argument.name == "probs":
        if not values.any():
            return "A whole row is zero, as when every choice is masked.", "leave at least one choice possible."
        return "", "if these are logits, apply softmax or sigmoid first; a distribution takes them as logits=."
    return "", "constrain it, with softplus, sigmoid or clamp."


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
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    call = next((frame.f_locals["self"] for frame in frames if frame.f_code is Call.run.__code__), None)
    if call and may_reject_a_value(error):
        return [(f"an argument of {public_name(call.op.name)}", each) for each in call.inputs() if is_dense(each)]
    suspects = suspects_of(error, with_callers=False) or ()
    return [(f"the variable {name}", value) for name, value, _ in suspects if isinstance(value, Tensor)]


def rejects_a_value(error: Exception) -> bool:
    """Return whether an error is about a value, as those of torch.distributions and binary_cross_entropy are."""
    return names_a_bad_value(error) or invalid_argument(error) is not None
