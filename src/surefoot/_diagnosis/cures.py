"""The common mechanisms of a NaN, each with the evidence that shows it and its usual cure."""

import math
import re
from typing import NamedTuple

from surefoot._diagnosis import signs
from surefoot._diagnosis.facts import Facts
from surefoot._diagnosis.sites import Site, public_name
from surefoot._diagnosis.wording import dtype_limit, magnitude
from surefoot._records.diagnosis import Cause


class Mechanism(NamedTuple):
    """Applies where `op` matches the whole of the operation's name and the facts pass `test`."""

    op: str
    test: signs.Test
    cure: str
    cause: Cause | None = None


_LOG, _DIVIDE = "log|log2|log10", "div|floor_divide|remainder|fmod"
_SUMS = "add|sub|mul|div|pow|.*mm|mv|dot|mean|.*prod|.*(convolution|sum|norm|var|std|_loss|attention).*"

_FORWARD = (
    Mechanism(
        _DIVIDE,
        signs.in_half(signs.is_zero("other", "add|clamp.*")),
        "The divisor is zero, and an epsilon below 6e-8 is zero in float16 too. Divide in float32, or use "
        "an epsilon of 1e-4.",
    ),
    Mechanism(
        _DIVIDE,
        signs.is_zero("other", "std.*|var.*"),
        "The divisor is a spread, which is zero for constant values. Add an epsilon to it, or drop such samples.",
    ),
    Mechanism(
        _DIVIDE,
        signs.is_zero("other", ".*norm"),
        "The divisor is the length of a zero vector. Use F.normalize, or clamp the length from below.",
    ),
    Mechanism(
        _DIVIDE,
        signs.is_zero("other", "sum"),
        "The divisor is a sum or a count that came to zero, as for an empty mask. Clamp it from below.",
    ),
    Mechanism(
        _DIVIDE,
        lambda f: f.value("other") == 0 and "other" in f.operands and f.operands["other"].dtype.startswith("int"),
        "The divisor is a count of zero, as when every label of the batch is ignored. Drop such batches, or clamp "
        "the count from below.",
        "batch",
    ),
    Mechanism(_DIVIDE, signs.is_zero("other"), "The divisor is zero. Add an epsilon to it, or clamp it from below."),
    Mechanism("reciprocal|rsqrt", signs.is_zero("self"), "This divides by zero. Add an epsilon to the argument."),
    Mechanism(
        _LOG,
        signs.is_zero("self", "_softmax"),
        "A probability underflowed to zero. Use log_softmax, or F.cross_entropy on the logits.",
    ),
    Mechanism(
        _LOG,
        signs.is_zero("self", "sigmoid|rsub"),
        "A probability reached exactly 0 or 1. Use F.logsigmoid or F.binary_cross_entropy_with_logits, or clamp it.",
    ),
    Mechanism(
        _LOG,
        signs.is_zero("self"),
        "The logarithm of zero is -inf. Clamp the argument from below, or for a probability stay in log "
        "space with log_softmax.",
    ),
    Mechanism(
        f"{_LOG}|xlogy",
        signs.is_negative,
        "A negative number has no logarithm. Clamp it, or make it positive with softplus.",
    ),
    Mechanism("log1p", lambda f: f.value("self") <= -1, "log1p needs an argument above -1. Clamp it."),
    Mechanism(
        "sqrt|rsqrt",
        signs.is_negative,
        "A negative number has no square root, and rounding can take a variance or a squared distance "
        "below zero. Clamp it to a small positive value.",
    ),
    Mechanism(
        "pow",
        lambda f: signs.is_negative(f) and math.isnan(f.result),
        "A negative base has no fractional power. Clamp the base, or use sign(x) * abs(x) ** p.",
    ),
    Mechanism("pow", signs.is_zero("self"), "A negative power of zero divides by zero. Add an epsilon to the base."),
    Mechanism(
        "acos|asin",
        lambda f: abs(f.value("self")) > 1,
        "The argument is outside [-1, 1]. Clamp it to [-1 + 1e-6, 1 - 1e-6]; the slope is infinite at the ends.",
    ),
    Mechanism(
        "atanh|erfinv",
        lambda f: abs(f.value("self")) >= 1,
        "The argument must be strictly between -1 and 1, and tanh saturates at both. Clamp it.",
    ),
    Mechanism("acosh", lambda f: f.value("self") < 1, "The argument is below 1. Clamp it to at least 1 + 1e-6."),
    Mechanism("logit", signs.always, "The argument must be strictly between 0 and 1. Pass eps to torch.logit."),
    Mechanism(
        "lgamma|digamma",
        lambda f: f.value("self") <= 0,
        "The function has poles at 0 and the negative integers. Add an epsilon to the argument.",
    ),
    Mechanism(
        "exp|exp2|expm1|cosh|sinh",
        signs.is_infinite,
        "The result is past {limit}. Clamp the exponent, or use logsumexp, softmax or softplus, which do not overflow.",
    ),
    Mechanism(
        ".*softmax|.*attention.*",
        signs.has_mask,
        "Every entry of a row is masked with -inf. Leave one unmasked, or mask with "
        "torch.finfo(dtype).min, or drop empty sequences.",
    ),
    Mechanism(
        "mul|xlogy",
        signs.turns_infinity,
        "Zero times infinity is NaN, so multiplying does not apply a mask. Use masked_fill or torch.where, "
        "or mask with torch.finfo(dtype).min.",
    ),
    Mechanism(
        "add|sub|rsub",
        signs.turns_infinity,
        "Two infinities cancelled, as when a fully masked row has its maximum taken off. Mask with "
        "torch.finfo(dtype).min.",
    ),
    Mechanism(
        "nll_loss.*",
        signs.ignores_all,
        "Every label is ignore_index, so the mean is 0 / 0. Skip this term for such a batch, or use "
        "reduction='sum' and divide by a count of at least 1.",
        "batch",
    ),
    Mechanism(
        "nll_loss.*",
        lambda f: "weight" in f.operands and f.operands["weight"].bad > 0,
        "A class weight is infinite, as one over a count of zero is. Clamp the counts from below.",
    ),
    Mechanism(
        "nll_loss.*|gather",
        signs.has_mask,
        "The target is a class that is masked with -inf. Correct the mask or the label.",
    ),
    Mechanism(
        "sum|mean",
        signs.has_mask,
        "Masked entries are part of the sum, as with label smoothing. Leave them out, or mask with a finite value.",
    ),
    Mechanism(
        ".*mm|convolution|.*_norm|mse_loss|.*l1_loss|huber_loss",
        signs.has_mask,
        "A -inf that served as a mask is used as a number, as after a maximum over nothing but padding. Fill such "
        "entries with a finite value first.",
    ),
    Mechanism(
        ".*ctc_loss",
        signs.is_infinite,
        "No alignment exists, as when a target is longer than its input. Drop such samples, or pass "
        "zero_infinity=True.",
        "batch",
    ),
    Mechanism(
        "mean|median|mse_loss|.*l1_loss|huber_loss|binary_cross_entropy.*",
        signs.reduces_at_most(0),
        "The selection is empty, so its mean is 0 / 0. Skip the term when it is, or divide a sum by a "
        "count of at least 1.",
        "batch",
    ),
    Mechanism(
        "std.*|var.*",
        signs.reduces_at_most(1),
        "One value has no sample variance. Pass correction=0, or skip groups of one.",
    ),
    Mechanism(
        "weight_norm_interface",
        lambda f: magnitude(f.operands["v"]) == 0,
        "Weights that are all zero have no direction. Initialise them before applying weight_norm.",
        "model",
    ),
    Mechanism(".*empty.*", signs.always, "This memory was never written. Use torch.zeros, or fill all of it."),
    Mechanism(
        "linalg_(slogdet|inv_ex|solve_ex|cholesky_ex|solve_triangular)",
        signs.always,
        "The matrix is singular, or nearly so. Add a small multiple of the identity, or use float64.",
    ),
    Mechanism(
        ".*batch_norm.*",
        signs.has_negative_variance,
        "A running variance is negative, as after a bad merge of checkpoints. Recompute the statistics.",
        "model",
    ),
    Mechanism(
        ".*batch_norm.*",
        signs.overflows,
        "The batch's variance is past {limit}. Scale the inputs, and keep normalisation layers in float32.",
    ),
    Mechanism(
        "_to_copy|copy",
        signs.is_infinite,
        "The value is past {limit}. Keep it in float32 or bfloat16; for a mask, use torch.finfo(dtype).min.",
    ),
    Mechanism(
        _SUMS,
        signs.in_half(signs.overflows),
        "The result is past {limit}. Compute this part in float32, outside autocast, or use bfloat16.",
    ),
    Mechanism(
        _SUMS,
        signs.overflows,
        "The result is past {limit}. Scale the inputs; if the weights are this large, lower the learning rate.",
    ),
)

# These match the name of the node whose derivative failed.
_BACKWARD = (
    Mechanism(
        "Sqrt.*|.* of Sqrt.*",
        signs.has_zero,
        "The slope of sqrt is infinite at 0. Add an epsilon under the root; for a length, "
        "torch.linalg.vector_norm is safe at 0.",
    ),
    Mechanism(
        "Pow.*|.* of Pow.*",
        signs.has_zero,
        "A power below 1 has an infinite slope at 0. Add an epsilon to the base, or clamp it from below.",
    ),
    Mechanism(
        "(Acos|Asin|Acosh|Atanh)Backward.*",
        signs.has_zero,
        "The slope is infinite at the end of the domain. Clamp the argument to 1e-6 inside it.",
    ),
    Mechanism(
        "(Atan2|Angle|Hypot)Backward.*",
        signs.always,
        "There is no derivative at the origin, and it overflows close by. Add an epsilon to one argument.",
    ),
    Mechanism(
        "(Std|.*Norm|.*Dist|Cdist)Backward.*|.* of .*(Std|Norm).*",
        signs.has_zero,
        "A spread or a length has no derivative at 0. Write it as the root of a sum plus an epsilon.",
    ),
    Mechanism(
        "Linalg(Eigh?|Svd)Backward.*",
        signs.always,
        "The gradient of the vectors divides by the gaps between eigenvalues or singular values, and fails "
        "when two are equal. Add a different small number to each diagonal entry, or use the values alone.",
    ),
    Mechanism(
        "(Log|Log2|Log10|Div|Reciprocal|Rsqrt|Xlogy)Backward.*",
        signs.has_zero,
        "The derivative divides by zero, even where the result is masked or clamped afterwards. Make the "
        "argument safe before the operation.",
    ),
    Mechanism(
        "(Logsumexp|Logaddexp|Logcumsumexp)Backward.*",
        signs.turns_infinity,
        "Every term is -inf, so the derivative takes -inf from -inf. Mask with torch.finfo(dtype).min.",
    ),
    Mechanism(
        ".*",
        signs.turns_infinity,
        "An infinite mask met a zero gradient. Apply the mask after this operation, or make it finite.",
    ),
    Mechanism(
        ".*",
        signs.in_half(lambda f: signs.is_infinite(f) and not signs.has_zero(f)),
        "The gradient is past {limit}. Lower the loss scale, or compute this part in float32 or bfloat16.",
    ),
    Mechanism(
        ".*",
        lambda f: signs.is_infinite(f) and not signs.has_zero(f),
        "The gradient is past {limit}. Bound the values that go into this operation.",
    ),
)


def find_cure(facts: Facts, site: Site) -> tuple[str | None, Cause | None]:
    """Return the cure for the first mechanism that the facts show, if any, and the cause that it implies."""
    is_builtin_derivative = site.is_derivative and not site.handwritten
    name, mechanisms = (site.op, _BACKWARD) if is_builtin_derivative else (public_name(facts.op), _FORWARD)
    for mechanism in mechanisms:
        if re.fullmatch(mechanism.op, name) and mechanism.test(facts):
            return mechanism.cure.format(limit=dtype_limit(facts.dtype)), mechanism.cause
    return None, None
