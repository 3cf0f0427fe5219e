"""Checks the targets of one replica, and steps off a kink where the point itself cannot be judged."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from surefoot._gradients.judge import Judge, Outcome
from surefoot._gradients.noise import measure_noise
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
    # A gradient of exactly zero, as behind a layer that starts at zero, is right whatever the backward pass
    # does. So it is tried again beside the point, and keeps its pass unless it is wrong there.
    provisional: dict[str, TensorCheck] = {}
    for nudge in nudges:
        if not targets:
            return
        if nudge:
            replica.nudge(nudge, generator)
        if not math.isfinite(replica.value):
            reason = Outcome.UNDEFINED.value if nudge else f"the loss is {replica.value}"
            yield from (provisional.get(t.name, TensorCheck(t.name, "inconclusive", reason)) for t in targets)
            return
        noise = measure_noise(replica, targets, generator)
        attempted, targets = targets, []
        for target in attempted:
            judge = Judge(replica, target, noise, step_size)
            finding = method(judge, generator)
            if finding.overall.outcome is Outcome.WRONG:
                # With no wrong entry to show, it takes two wrong directions to rule out a coincidence of kinks.
                unproven = not finding.wrong and target.name not in suspected
                # A step that is longer than the nudge reaches back over the kinks that were stepped off.
                too_long = 0 < nudge < nudges[-1] and finding.overall.estimate.step > nudge * target.scale
                suspected.add(target.name)
                if unproven or too_long:
                    finding.overall = finding.overall._replace(outcome=Outcome.ROUGH)
            check = _conclude(judge, finding, nudged=bool(nudge))
            if check.verdict == "ok" and retry and not nudge and not target.typical_gradient:
                provisional[target.name] = check
                targets.append(target)
            elif check.verdict == "inconclusive" and nudge != nudges[-1]:
                targets.append(target)
            else:
                yield check if check.verdict == "failed" else provisional.get(target.name, check)


def _conclude(judge: Judge, finding: Finding, *, nudged: bool) -> TensorCheck:
    target = judge.target
    outcome, estimate, tolerance = finding.overall
    check = TensorCheck(target.name, "ok", "", estimate.step, tolerance, passed=tuple(finding.right))
    if outcome is Outcome.RIGHT:
        summary = "unused" if not target.has_gradient else "zero, as far as the noise shows" if judge.vanishes else ""
    elif outcome is Outcome.WRONG:
        along = GradientEntry(
            target.name, None, None, estimate.analytical, estimate.numerical, estimate.step, tolerance
        )
        check = replace(check, verdict="failed", failures=tuple(finding.wrong) or (along,))
        summary = _describe_error(target, finding)
    else:
        return replace(check, verdict="inconclusive", summary=_describe_doubt(judge, finding))
    beside = "checked just beside the given point" if nudged else ""
    return replace(check, summary="; ".join(filter(None, (summary, beside))))


def _describe_doubt(judge: Judge, finding: Finding) -> str:
    replica, target, noise = judge.replica, judge.target, judge.noise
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
    along = finding.overall.estimate
    pairs = [(along.analytical, along.numerical), *((entry.analytical, entry.numerical) for entry in finding.wrong)]
    if not all(numerical for _, numerical in pairs):
        return None
    ratios = [analytical / numerical for analytical, numerical in pairs]
    factor = ratios[-1].real
    return factor if all(abs(ratio - factor) <= 0.01 * abs(factor - 1) for ratio in ratios) else None


def _describe_factor(factor: float) -> str:
    names = {"2": "twice too large", "0.5": "half what it should be", "-1": "has the wrong sign"}
    return names.get(f"{factor:.4g}", f"{factor:.6g} times what it should be")
