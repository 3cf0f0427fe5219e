"""The two methods of checking one tensor: along a random direction, or entry by entry."""

import math
from dataclasses import dataclass, field

import torch

from surefoot._gradients.comparison import NEGLIGIBLE, Agreement, Comparator, Comparison
from surefoot._gradients.report import GradientEntry
from surefoot._gradients.targets import Direction

# How many of the largest entries stand for a tensor that is wrong throughout.
_SAMPLE = 3


@dataclass
class TensorResult:
    """What a method made of one tensor."""

    #: The comparison along the random direction, or the worst among the entries.
    overall: Comparison
    wrong: list[GradientEntry] = field(default_factory=list)
    right: list[GradientEntry] = field(default_factory=list)
    #: Whether the rest of the tensor is known to be right.
    complete: bool = True


def check_entries(comparator: Comparator) -> TensorResult:
    target = comparator.target
    wrong, right, comparisons = [], [], []
    for position in range(0, target.size, len(target.parts(0))):
        if position not in target.exempt:
            comparison, entry = _compare_entry(comparator, position)
            comparisons.append(comparison)
            if comparison.agreement is Agreement.WRONG:
                wrong.append(entry)
            elif comparison.agreement is Agreement.RIGHT:
                right.append(entry)
    if not comparisons:  # nothing but padding
        comparisons.append(comparator.compare(Direction(0, target.entry(0).weights * 0)))
    return TensorResult(max(comparisons, key=_severity), wrong, right)


def check_direction(comparator: Comparator, generator: torch.Generator, *, limit: int, splits: int = 0) -> TensorResult:
    """Compare along one random direction and, if they differ, find up to `limit` entries that are to blame.

    A direction that is too rough to compare is cut into quarters, and those again, up to `splits` times.
    """
    if broken := _check_finite(comparator, limit=limit):
        return broken
    target = comparator.target
    direction = target.random_direction(generator)
    overall, part = _compare_in_parts(comparator, direction, splits)
    if overall.agreement is not Agreement.WRONG and not comparator.is_sharp(overall):
        # In much noise, a mistake in the gradient's size shows best along the gradient, where it adds up.
        uphill = Direction(0, direction.weights.abs() * target.gradient.sign())
        along = comparator.compare(uphill)
        if along.agreement is Agreement.WRONG and abs(along.estimate.gap) > 1e-3 * along.estimate.analytical:
            overall, direction, part = along, uphill, uphill
    result = TensorResult(overall, complete=overall.agreement is Agreement.RIGHT)
    if overall.agreement is not Agreement.WRONG:
        return result
    comparator.step = overall.estimate.step
    direction.weights[: part.start] = direction.weights[part.stop :] = 0
    _search(comparator, direction, result, limit if target.typical_gradient else min(limit, _SAMPLE))
    result.complete &= len(part.weights) == target.size
    # Many errors that are each negligible add up along a direction.
    whole = target.typical_gradient * math.sqrt(target.size)
    if not result.wrong and abs(result.overall.estimate.gap) <= NEGLIGIBLE * whole:
        result.overall = result.overall._replace(agreement=Agreement.RIGHT)
    return result


def _compare_in_parts(comparator: Comparator, direction: Direction, splits: int) -> tuple[Comparison, Direction]:
    """Return the worst comparison and its part. Fewer entries cross fewer kinks in a step of the same length."""
    whole = comparator.compare(direction)
    if whole.agreement is not Agreement.ROUGH or not splits or len(direction.weights) == 1:
        return whole, direction
    results = []
    for part in direction.split(4):
        results.append(_compare_in_parts(comparator, part, splits - 1))
        if results[-1][0].agreement is not Agreement.RIGHT:
            break
    return max(results, key=lambda result: _severity(result[0]))


def _search(comparator: Comparator, direction: Direction, result: TensorResult, limit: int) -> None:
    """Take wrong entries out of the direction until what is left of it is right."""
    agreements = set()

    def take_out(position: int) -> bool:
        comparison, entry = _compare_entry(comparator, position)
        agreements.add(comparison.agreement)
        if comparison.agreement is not Agreement.WRONG:
            return False
        result.wrong.append(entry)
        direction.weights[list(comparator.target.parts(position))] = 0
        return True

    # Where the largest entries are wrong, the tensor is likely wrong throughout and halving would be waste.
    sizes = comparator.target.gradient.abs().masked_fill_(direction.weights == 0, -1)
    sample = min(_SAMPLE, limit)
    while len(result.wrong) < sample and sizes.max() > 0 and take_out(largest := int(sizes.argmax())):
        sizes[list(comparator.target.parts(largest))] = -1
    throughout = len(result.wrong) == sample and comparator.target.size > limit

    rest = comparator.compare(direction) if result.wrong else result.overall
    misses = 0
    while rest.agreement is Agreement.WRONG and len(result.wrong) < limit and misses < 2 and not throughout:
        position = _halve(comparator, direction, rest.estimate.gap)
        if not direction.weights[position] or not take_out(position):
            direction.weights[position] = 0
            misses += 1
        rest = comparator.compare(direction)
    result.complete = rest.agreement is Agreement.RIGHT and not misses
    if Agreement.JUMPS in agreements:  # the direction and the other entries may have crossed jumps at every step size
        result.wrong.clear()
        result.overall = result.overall._replace(agreement=Agreement.JUMPS)


def _halve(comparator: Comparator, direction: Direction, gap: float) -> int:
    """Follow the half that holds more of the gap, down to one entry. The second half's share is the rest."""
    while len(direction.weights) > 1:
        first, second = direction.split(2)
        share = comparator.probe(first).sharpest(comparator.step, wanted=abs(gap) / 8, expected=(0.0, gap)).gap
        direction, gap = (first, share) if abs(share) >= abs(gap - share) else (second, gap - share)
    return direction.start


def _check_finite(comparator: Comparator, *, limit: int) -> TensorResult | None:
    """Entries that are not finite would hide the others along any direction, so they are reported alone."""
    target = comparator.target
    positions = target.gradient.isfinite().logical_not_().nonzero().flatten()
    if not len(positions):
        return None
    firsts = dict.fromkeys(target.parts(position).start for position in positions[:limit].tolist())
    comparisons, entries = zip(*(_compare_entry(comparator, position) for position in firsts), strict=True)
    return TensorResult(comparisons[0], list(entries), complete=False)


def _compare_entry(comparator: Comparator, position: int) -> tuple[Comparison, GradientEntry]:
    target = comparator.target
    parts = [comparator.compare(target.entry(part)) for part in target.parts(position)]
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
    return comparison.agreement is Agreement.WRONG, comparison.agreement is not Agreement.RIGHT, comparison.tolerance
