"""Infers a batch's layout from its shapes. Time and fields look like samples, so a trace has the last word."""

import math
from typing import Any, NamedTuple

from torch import nn

from surefoot._diagnosis.layouts import UNSPLIT, Layout, Place, list_lengths, shape_of

#: These say which axis of their input has the samples.
SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)
# A lone list this short, or a tuple, is more likely (inputs, targets) than a list of samples.
_MAX_FIELDS = 3


class Guess(NamedTuple):
    """The likeliest layout, and the one to take if the step refutes it."""

    layout: Layout
    rival: Layout | None = None
    #: Whether the shapes speak for the rival too, so that it wins if its axis outlives the other.
    is_close: bool = False


def infer_layout(model: nn.Module, batch: Any) -> Guess:
    """Return the layout that accounts for most of the batch, with samples first unless there is a reason."""
    shapes = [shape for place in UNSPLIT.places(batch) if (shape := shape_of(place.value))]
    leading = [_layout(batch, shape[0], (0,)) for shape in shapes]
    listed = [Layout(size, (0,), in_lists=True) for size in list_lengths(batch)]
    second = [_layout(batch, shape[1], (1, 0)) for shape in shapes if len(shape) > 1]
    usual, time_first = _best(leading + listed, batch), _best(second, batch)
    if usual.in_lists:  # the items may yet be fields, such as observations, actions and rewards
        stacked = _best(leading, batch)
        is_tie = _fit(stacked, batch)[0] == _fit(usual, batch)[0]
        return Guess(usual, stacked, is_close=True) if is_tie and _witnesses(usual, batch) == 1 else Guess(usual)
    gain = _fit(time_first, batch)[0] - _fit(usual, batch)[0]
    if gain < 0 or time_first == UNSPLIT:
        return Guess(usual)
    # The second axis of a matrix of floats is its features, unless the step shows otherwise.
    if not any(map(_is_sequence, time_first.places(batch))):
        return Guess(usual, time_first)
    layers = [module for module in model.modules() if isinstance(module, SEQUENCE_LAYERS)]
    if (gain and time_first.size == usual.size) or (layers and not layers[0].batch_first):
        return Guess(time_first, usual)
    return Guess(usual, time_first, is_close=gain > 0)


def _layout(batch: Any, size: int, axes: tuple[int, ...]) -> Layout:
    """Return a layout of arrays, with the entries that give the samples' lengths in a joined one."""
    values = [place.value for place in UNSPLIT.places(batch)]
    rows = {shape[0] for shape in map(shape_of, values) if shape and shape[0] > size}
    counts = [value for value in values if shape_of(value) == (size,) and "int" in str(value.dtype)] if rows else []
    lengths = [tuple(value.tolist()) for value in counts]
    return Layout(
        size, axes, in_lists=False, joins=tuple(n for n in lengths if sum(n) in rows and min(n, default=0) > 0)
    )


def _is_sequence(place: Place) -> bool:
    return place.axis == 1 and (place.value.ndim > 2 or "float" not in str(place.value.dtype))


def _best(layouts: list[Layout], batch: Any) -> Layout:
    possible = (layout for layout in dict.fromkeys(layouts) if layout.size)
    return max(possible, key=lambda layout: _fit(layout, batch), default=UNSPLIT)


def _witnesses(layout: Layout, batch: Any) -> int:
    """Count the lists and arrays that are as long as a layout has samples."""
    return list(list_lengths(batch)).count(layout.size) + sum(place.axis == 0 for place in layout.places(batch))


def _fit(layout: Layout, batch: Any) -> tuple[int, bool, int]:
    """Rank a layout by the axes of the entries that it splits, then by its lists, then by their values."""
    shapes = [shape_of(place.value) for place in layout.places(batch) if layout.divides(place)]
    # A list of names counts as one entry, and a square mask over time says little of the samples.
    axes = sum(1 if shape == (layout.size,) * 2 else len(shape) for shape in shapes)
    axes += shapes.count(()) // max(layout.size, 1)
    is_long = layout.size > _MAX_FIELDS and not (isinstance(batch, tuple) and len(batch) == layout.size)
    is_borne_out = is_long or _witnesses(layout, batch) > 1
    return axes, layout.in_lists and is_borne_out, sum(map(math.prod, shapes))
