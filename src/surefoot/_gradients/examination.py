"""Checks the targets of one replica, and steps off a kink where the point itself cannot be judged."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from surefoot._gradients.judge import Judge, Outcome
from surefoot._gradients.noise import Noise, measure_noise
from surefoot._gradients.replica import Replica
from surefoot._gradients.report import GradientEntry, TensorCheck
from surefoot._gradients.search import Finding
from surefoot._gradients.targets import Target

Method = Callable[[Judge, torch.Generator], Finding]

# How far all values are moved before each new attempt, in units of each tensor's scale. ReLUs at exactly
# zero and ties in a maximum are common, and there no derivative exists to compare with.
_NUDGES = (1e-4, 1e-2)


def examine(
    replica: Replica,
    targets: Sequence[Target],
    method: Method,
    step_size: float | None,
    *,
    retry: bool = True,
) -> Iterator[TensorCheck]:
    """Yield each target's result as soon as it is known. The replica must have been differentiated."""
    generator = torch.Generator().manual_seed(0)
    nudges = (0.0, *_NUDGES) if retry else (0.0,)
    suspected: set[str] = set()
    for nudge in nudges:
        if not targets:
            return
        if nudge:
            _nudge(replica, nudge, generator)
        if not math.isfinite(replica.value):
            reason = Outcome.UNDEFINED.value if nudge else f"the loss is {replica.value}"
            yield from (TensorCheck(target.name, "inconclusive", reason) for target in targets)
            return
        noise = measure_noise(replica, targets, generator)
        attempted, targets = targets, []
        for target in attempted:
            finding = method(Judge(replica, target, noise, step_size), generator)
            # With no wrong entry to show, it takes two wrong directions to rule out a coincidence of kinks.
            if finding.overall.outcome is Outcome.WRONG and not finding.wrong and target.name not in suspected:
                suspected.add(target.name)
                finding.overall = finding.overall._replace(outcome=Outcome.ROUGH)
            if finding.overall.outcome in (Outcome.RIGHT, Outcome.WRONG) or nudge == nudges[-1]:
                yield _conclude(replica, target, finding, noise, nudged=bool(nudge))
            else:
                targets.append(target)


def _nudge(replica: Replica, distance: float, generator: torch.Generator) -> None:
    for target in replica.targets:
        values, (_, weights) = target.read(0, target.size), target.random_direction(generator)
        target.write(0, values.add_(weights, alpha=distance * target.scale))
    replica.differentiate()


def _conclude(replica: Replica, target: Target, finding: Finding, noise: Noise, nudged: bool) -> TensorCheck:
    outcome, estimate, tolerance = finding.overall
    check = TensorCheck(target.name, "ok", "", estimate.step, tolerance, passed=tuple(finding.right))
    if outcome is Outcome.RIGHT:
        summary = "" if target.has_gradient else "unused"
    elif outcome is Outcome.WRONG:
        along = GradientEntry(
            target.name, None, None, estimate.analytical, estimate.numerical, estimate.step, tolerance
        )
        check = replace(check, verdict="failed", failures=tuple(finding.wrong) or (along,))
        summary = _describe_error(target, finding)
    else:
        return replace(check, verdict="inconclusive", summary=_describe_doubt(replica, target, finding, noise))
    beside = "checked just beside the given point, which could not be judged" if nudged else ""
    return replace(check, summary="; ".join(filter(None, (summary, beside))))


def _describe_doubt(replica: Replica, target: Target, finding: Finding, noise: Noise) -> str:
    outcome, estimate, tolerance = finding.overall
    if replica.loss() != replica.value:
        return "the loss differs between identical calls: it draws on state that the check cannot reset"
    if outcome not in (Outcome.NOISY, Outcome.ROUGH):
        return outcome.value
    return (
        f"{outcome.value} (the loss is {replica.value:.3g} ± {noise.deviation:.1g}, so an error below "
        f"{max(tolerance, 2 * abs(estimate.gap)):.1g} would not show, "
        f"and a typical entry of the gradient is {target.typical_gradient:.1g})"
    )


def _describe_error(target: Target, finding: Finding) -> str:
    count = len(finding.wrong)
    if not target.has_gradient:
        return "moves the loss but gets no gradient: look for a stray detach(), .data, .item() or no_grad()"
    if broken := int(target.gradient.isfinite().logical_not_().sum()):
        return f"{broken:,} of {target.size:,} values are not finite"
    if not target.typical_gradient:
        return "moves the loss but its gradient is zero"
    if not count:
        return "wrong along a random direction, though no one entry stands out from the noise"
    if (count == target.twin.numel() or not finding.complete) and (factor := _common_factor(finding)):
        return _describe_factor(factor)
    if finding.complete:
        return f"{count:,} of {target.twin.numel():,} entries {'is' if count == 1 else 'are'} wrong"
    return f"wrong in {count:,} {'entry' if count == 1 else 'entries'} found, and in more that are not listed"


def _common_factor(finding: Finding) -> float | None:
    """Return the ratio of the two gradients, if the entries and the whole direction all show the same."""
    pairs = [(case.analytical, case.numerical) for case in (finding.overall.estimate, *finding.wrong)]
    if not all(numerical for _, numerical in pairs):
        return None
    ratios = [analytical / numerical for analytical, numerical in pairs]
    factor = ratios[-1].real
    return factor if all(abs(ratio - factor) <= 0.01 * abs(factor - 1) for ratio in ratios) else None


def _describe_factor(factor: float) -> str:
    names = {"2": "twice too large", "0.5": "half what it should be", "-1": "has the wrong sign"}
    return names.get(f"{factor:.4g}", f"{factor:.6g} times what it should be")
