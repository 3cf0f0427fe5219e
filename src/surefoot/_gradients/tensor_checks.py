"""Checks the targets of one replica, and steps off a kink where the point itself cannot be checked."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from surefoot._gradients.comparison import Agreement, Comparator
from surefoot._gradients.differences import measure_noise
from surefoot._gradients.replica import Replica
from surefoot._gradients.report import GradientEntry, TensorCheck
from surefoot._gradients.search import TensorResult
from surefoot._gradients.targets import Target

Method = Callable[[Comparator, torch.Generator], TensorResult]

# How far all values are moved before each new attempt, in units of each tensor's scale. ReLUs at exactly
# zero and ties in a maximum are common, and there no derivative exists to compare with.
_PERTURBATIONS = (1e-4, 1e-2)
_FACTOR_NAMES = {"2": "twice too large", "0.5": "half what it should be", "-1": "has the wrong sign"}


def check_tensors(
    replica: Replica,
    targets: Sequence[Target],
    method: Method,
    step_size: float | None,
    *,
    retry: bool = True,
) -> Iterator[TensorCheck]:
    """Yield each target's result as soon as it is known. The replica must have been differentiated."""
    generator = torch.Generator().manual_seed(0)
    perturbations = (0.0, *_PERTURBATIONS) if retry else (0.0,)
    suspected: set[str] = set()
    # A gradient of exactly zero, as behind a layer that starts at zero, is right whatever the backward pass
    # does. So it is tried again beside the point, and keeps its pass unless it is wrong there.
    provisional: dict[str, TensorCheck] = {}
    for perturbation in perturbations:
        if not targets:
            return
        if perturbation:
            replica.perturb(perturbation, generator)
        if not math.isfinite(replica.value):
            reason = Agreement.UNDEFINED.value if perturbation else f"the loss is {replica.value}"
            yield from (provisional.get(t.name, TensorCheck(t.name, "inconclusive", reason)) for t in targets)
            return
        noise = measure_noise(replica, targets, generator)
        attempted, targets = targets, []
        for target in attempted:
            comparator = Comparator(replica, target, noise, step_size)
            result = method(comparator, generator)
            if result.overall.agreement is Agreement.WRONG:
                # With no wrong entry to show, it takes two wrong directions to rule out a coincidence of kinks.
                unproven = not result.wrong and target.name not in suspected
                # A step that is longer than the perturbation reaches back over the kinks that were stepped off.
                too_long = (
                    0 < perturbation < perturbations[-1] and result.overall.estimate.step > perturbation * target.scale
                )
                suspected.add(target.name)
                if unproven or too_long:
                    result.overall = result.overall._replace(agreement=Agreement.ROUGH)
            check = _conclude(comparator, result, perturbed=bool(perturbation))
            if check.verdict == "ok" and retry and not perturbation and not target.typical_gradient:
                provisional[target.name] = check
                targets.append(target)
            elif check.verdict == "inconclusive" and perturbation != perturbations[-1]:
                targets.append(target)
            else:
                yield check if check.verdict == "failed" else provisional.get(target.name, check)


def _conclude(comparator: Comparator, result: TensorResult, *, perturbed: bool) -> TensorCheck:
    target = comparator.target
    agreement, estimate, tolerance = result.overall
    check = TensorCheck(target.name, "ok", "", estimate.step, tolerance, passed=tuple(result.right))
    if agreement is Agreement.RIGHT:
        summary = (
            "unused" if not target.has_gradient else "zero, within the rounding noise" if comparator.vanishes else ""
        )
    elif agreement is Agreement.WRONG:
        along = GradientEntry(
            target.name, None, None, estimate.analytical, estimate.numerical, estimate.step, tolerance
        )
        check = replace(check, verdict="failed", failures=tuple(result.wrong) or (along,))
        summary = _describe_error(target, result)
    else:
        return replace(check, verdict="inconclusive", summary=_describe_inconclusive(comparator, result))
    beside = "checked at slightly perturbed values" if perturbed else ""
    return replace(check, summary="; ".join(filter(None, (summary, beside))))


def _describe_inconclusive(comparator: Comparator, result: TensorResult) -> str:
    replica, target, noise = comparator.replica, comparator.target, comparator.noise
    agreement, estimate, tolerance = result.overall
    if replica.loss() != replica.value:
        return "the loss differs between identical calls: it uses state or an RNG that the check cannot reset"
    if agreement not in (Agreement.NOISY, Agreement.ROUGH):
        return agreement.value
    return (
        f"{agreement.value} (the loss is {replica.value:.3g} ± {noise.deviation:.1g}, so an error below "
        f"{max(tolerance, 2 * abs(estimate.gap)):.1g} cannot be detected, "
        f"and a typical entry of the gradient is {target.typical_gradient:.1g})"
    )


def _describe_error(target: Target, result: TensorResult) -> str:
    count = len(result.wrong)
    if not target.has_gradient:
        return "affects the loss but gets no gradient: look for a stray detach(), .data, .item() or no_grad()"
    if broken := int(target.gradient.isfinite().logical_not_().sum()):
        return f"{broken:,} of {target.size:,} values are not finite"
    if not target.typical_gradient:
        return "affects the loss but its gradient is zero"
    if not count:
        return "wrong along a random direction, but no single entry is wrong by more than the rounding noise"
    if (count == target.working.numel() or not result.complete) and (factor := _common_factor(result)):
        return _FACTOR_NAMES.get(f"{factor:.4g}", f"{factor:.6g} times what it should be")
    if result.complete:
        return f"{count:,} of {target.working.numel():,} entries {'is' if count == 1 else 'are'} wrong"
    return f"wrong in {count:,} {'entry' if count == 1 else 'entries'} found, and in more that are not listed"


def _common_factor(result: TensorResult) -> float | None:
    """Return the ratio of the two gradients, if the entries and the whole direction all show the same."""
    along = result.overall.estimate
    pairs = [(along.analytical, along.numerical), *((entry.analytical, entry.numerical) for entry in result.wrong)]
    if not all(numerical for _, numerical in pairs):
        return None
    ratios = [analytical / numerical for analytical, numerical in pairs]
    factor = ratios[-1].real
    return factor if all(abs(ratio - factor) <= 0.01 * abs(factor - 1) for ratio in ratios) else None
