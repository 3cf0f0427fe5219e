"""The two methods of checking one tensor: along a random direction, or entry by entry."""

import math
from dataclasses import dataclass, field

import torch

from surefoot._gradients.judge import NEGLIGIBLE, Comparison, Judge, Outcome
from surefoot._gradients.report import GradientEntry
from surefoot._gradients.targets import Direction

# How many of the largest entries stand for a tensor that is wrong throughout.
_SAMPLE = 3


@dataclass
class Finding:
    """What a method made of one tensor."""

    #: The comparison along the random direction, or the worst among the entries.
    overall: Comparison
    wrong: list[GradientEntry] = field(default_factory=list)
    right: list[GradientEntry] = field(default_factory=list)
    #: Whether the rest of the tensor is known to be right.
    complete: bool = True


def check_entries(judge: Judge) -> Finding:
    """Compare every entry."""
    target = judge.target
    wrong, right, comparisons = [], [], []
    for position in range(0, target.size, len(target.parts(0))):
        if position not in target.exempt:
            comparison, entry = _compare_entry(judge, position)
            comparisons.append(comparison)
            if comparison.outcome is Outcome.WRONG:
                wrong.append(entry)
            elif comparison.outcome is Outcome.RIGHT:
                right.append(entry)
    if not comparisons:  # nothing but padding
        comparisons.append(judge.compare(Direction(0, target.entry(0).weights * 0)))
    return Finding(max(comparisons, key=_severity), wrong, right)


def check_direction(judge: Judge, generator: torch.Generator, *, limit: int, splits: int = 0) -> Finding:
    """Compare along one random direction and, if they differ, find up to `limit` entries that are to blame.

    A direction that is too rough to judge is cut into quarters, and those again, up to `splits` times.
    """
    if broken := _check_finite(judge, limit=limit):
        return broken
    target = judge.target
    direction = target.random_direction(generator)
    overall, part = _compare_in_parts(judge, direction, splits)
    if overall.outcome is not Outcome.WRONG and not judge.is_sharp(overall):
        # In much noise, a mistake in the gradient's size shows best along the gradient, where it adds up.
        uphill = Direction(0, direction.weights.abs() * target.gradient.sign())
        along = judge.compare(uphill)
        if along.outcome is Outcome.WRONG and abs(along.estimate.gap) > 1e-3 * along.estimate.analytical:
            overall, direction, part = along, uphill, uphill
    finding = Finding(overall, complete=overall.outcome is Outcome.RIGHT)
    if overall.outcome is not Outcome.WRONG:
        return finding
    judge.step = overall.estimate.step
    direction.weights[: part.start] = direction.weights[part.stop :] = 0
    _search(judge, direction, finding, limit if target.typical_gradient else min(limit, _SAMPLE))
    finding.complete &= len(part.weights) == target.size
    # Many errors that are each negligible add up along a direction.
    whole = target.typical_gradient * math.sqrt(target.size)
    if not finding.wrong and abs(finding.overall.estimate.gap) <= NEGLIGIBLE * whole:
        finding.overall = finding.overall._replace(outcome=Outcome.RIGHT)
    return finding


def _compare_in_parts(judge: Judge, direction: Direction, splits: int) -> tuple[Comparison, Direction]:
    """Return the worst comparison and its part. Fewer entries cross fewer kinks in a step of the same length."""
    whole = judge.compare(direction)
    if whole.outcome is not Outcome.ROUGH or not splits or len(direction.weights) == 1:
        return whole, direction
    results = []
    for part in direction.split(4):
        results.append(_compare_in_parts(judge, part, splits - 1))
        if results[-1][0].outcome is not Outcome.RIGHT:
            break
    return max(results, key=lambda result: _severity(result[0]))


def _search(judge: Judge, direction: Direction, finding: Finding, limit: int) -> None:
    """Take wrong entries out of the direction until what is left of it is right."""

    def take_out(position: int) -> bool:
        comparison, entry = _compare_entry(judge, position)
        if comparison.outcome is not Outcome.WRONG:
            return False
        finding.wrong.append(entry)
        direction.weights[list(judge.target.parts(position))] = 0
        return True

    # Where the largest entries are wrong, the tensor is likely wrong throughout and halving would be waste.
    sizes = judge.target.gradient.abs().masked_fill_(direction.weights == 0, -1)
    sample = min(_SAMPLE, limit)
    while len(finding.wrong) < sample and sizes.max() > 0 and take_out(largest := int(sizes.argmax())):
        sizes[list(judge.target.parts(largest))] = -1
    throughout = len(finding.wrong) == sample and judge.target.size > limit

    rest = judge.compare(direction) if finding.wrong else finding.overall
    misses = 0
    while rest.outcome is Outcome.WRONG and len(finding.wrong) < limit and misses < 2 and not throughout:
        position = _halve(judge, direction, rest.estimate.gap)
        if not direction.weights[position] or not take_out(position):
            direction.weights[position] = 0
            misses += 1
        rest = judge.compare(direction)
    finding.complete = rest.outcome is Outcome.RIGHT and not misses


def _halve(judge: Judge, direction: Direction, gap: float) -> int:
    """Follow the half that holds more of the gap, down to one entry. The second half's share is the rest."""
    while len(direction.weights) > 1:
        first, second = direction.split(2)
        share = judge.probe(first).sharpest(judge.step, wanted=abs(gap) / 8, expected=(0.0, gap)).gap
        direction, gap = (first, share) if abs(share) >= abs(gap - share) else (second, gap - share)
    return direction.start


def _check_finite(judge: Judge, *, limit: int) -> Finding | None:
    """Entries that are not finite would hide the others along any direction, so they are reported alone."""
    target = judge.target
    positions = target.gradient.isfinite().logical_not_().nonzero().flatten()
    if not len(positions):
        return None
    firsts = dict.fromkeys(target.parts(position).start for position in positions[:limit].tolist())
    comparisons, entries = zip(*(_compare_entry(judge, position) for position in firsts), strict=True)
    return Finding(comparisons[0], list(entries), complete=False)


def _compare_entry(judge: Judge, position: int) -> tuple[Comparison, GradientEntry]:
    target = judge.target
    parts = [judge.compare(target.entry(part)) for part in target.parts(position)]
    worst = max(parts, key=_severity)
    index, value = target.look_up(position)
    number = complex if len(parts) == 2 else float
    return worst, GradientEntry(
        name=target.name,
        index=index,
        value=value,
        analytical=number(*(part.estimate.analytical for part in parts)),
        numerical=number(*(part.estimate.numerical for part in parts)),
        step_size=worst.estimate.step,
        tolerance=worst.tolerance,
    )


def _severity(comparison: Comparison) -> tuple[bool, bool, float]:
    return comparison.outcome is Outcome.WRONG, comparison.outcome is not Outcome.RIGHT, comparison.tolerance
