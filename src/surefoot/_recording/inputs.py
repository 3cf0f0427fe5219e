"""Chooses where a replay starts, so that its inputs are the minibatch and not the data set that it came from."""

import inspect
import math
from collections import Counter, defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot._compat.subclasses import dispatches_itself
from surefoot._failures import ignoring_failures
from surefoot._recording.arguments import arrays_in, replace_arrays
from surefoot._recording.calls import Call, Kind, Value, ancestors, name_of
from surefoot._recording.replay import unwrapped
from surefoot._recording.source_names import written_as
from surefoot._records.input_names import InputKey
from surefoot._tensors.scan import is_finite

_JOINS = ("stack", "vstack", "cat", "concat", "concatenate", "pad_sequence")
# Up to this many tensors are more likely the fields or views of a batch than its samples.
_MAX_FIELDS = 2


def starting_values(roots: list[Call], batch: set[Value]) -> set[Value]:
    """Return the recorded values that a replay takes as given: minibatches, and without a `batch`, noise.

    What is computed from `batch` is always computed again.
    """
    calls = ancestors(roots)
    results: dict[Call | None, set[Value]] = defaultdict(set)
    used_whole: set[Value] = set()
    for call in calls:
        used_whole.update(call.reads[call.kind is Kind.SELECT :])
        for value in call.reads:
            results[value.call].add(value)
    taken: Counter[Value] = Counter()
    for call in calls:
        if call.kind is Kind.SELECT and call.reads:
            taken[call.reads[0]] += sum(math.prod(value.shape) for value in results[call])

    starts: set[Value] = set()
    of_batch = set(batch)
    of_whole: set[Value] = set()
    for call in calls:
        for value in results[call]:
            if call.kind is Kind.SELECT and value.kept is not None:
                whole = call.reads[0]
                is_start = _is_minibatch(value, call, taken[whole], is_used_whole=whole in used_whole)
            elif call.kind is Kind.SOURCE:
                is_start = not batch or bool(call.reads and "like" not in name_of(call.function))
            else:
                is_start = value.is_data and name_of(call.function) in _JOINS and len(call.reads) > _MAX_FIELDS
            sources = call.reads[:1] if call.kind is Kind.SELECT else call.reads
            if not of_batch.isdisjoint(call.reads):
                of_batch.add(value)
            elif not of_whole.isdisjoint(sources) or (call.kind is Kind.SELECT and not is_start):
                of_whole.add(value)  # a part of a minibatch, or a part of that
            elif is_start:
                starts.add(value)
    return starts


def _is_minibatch(part: Value, call: Call, taken: int, *, is_used_whole: bool) -> bool:
    """Return whether a selection is a minibatch. `taken` counts the elements that the step takes from its source."""
    whole, *indices = call.reads
    size = math.prod(whole.shape)
    if whole.is_overwritten:
        return True
    if any(index.dtype in (torch.bool, bool) for index in indices):
        return False
    # Indices that were computed, as by a sort, rearrange a batch. Those that were drawn or given make one.
    is_drawn = bool(indices) and all(index.is_data or (index.call and index.call.rng_state) for index in indices)
    has_fewer_rows = len(part.shape) == len(whole.shape) and part.shape[:1] < whole.shape[:1]
    if has_fewer_rows and (is_drawn or 2 * taken < size or (part.is_data and taken < size and not is_used_whole)):
        return True
    return part.is_data and not is_used_whole and (is_drawn or 2 * taken <= size)


def fit_to_batch(batch: Any, calls: list[Call], given: dict[Value, Any]) -> Any:
    """Return the batch with the values that the calls start from, or None if it only gave them their indices.

    An entry that reached them unseen, as through `torch.from_numpy`, is known by its shape and contents.
    """
    entries = arrays_in(batch)
    unused = [entry for entry in entries if entry not in given]
    twins: dict[Value, Value] = {}
    for value in given.keys() - entries:
        alike = [entry for entry in unused if entry.shape == value.shape and value.is_data and not value.is_carried]
        if len(alike) > 1:
            alike = [entry for entry in alike if _are_equal(entry.kept, given[value])]
        if alike and alike[0] not in twins:
            twins[alike[0]] = value
    computed_from = {value for call in calls for value in (call.reads[:1] if call.kind is Kind.SELECT else call.reads)}
    if computed_from.isdisjoint([*entries, *twins.values()]):
        return None
    return replace_arrays(batch, lambda entry: twins.get(entry, entry))


def _are_equal(first: Any, second: Any) -> bool:
    first, second = (torch.as_tensor(array).cpu().double() for array in (first, second))
    return torch.allclose(first, second, equal_nan=True)


def name_inputs(calls: list[Call], given: dict[Value, Any]) -> dict[str, Value | list[Value]]:
    """Return the given values that make up the minibatch, named after the modules' arguments that they reach.

    Those that one line takes in turn are a list, as the samples of unequal size were that the loop went through.
    """
    constants, names = _constants(calls, given), _argument_names(calls)
    uses: dict[object, list[Value]] = defaultdict(list)
    # One line also moves all the fields of a batch to a device, so a value's use is the first that is no move.
    moved: dict[Call | None, Value] = {}
    lines: dict[Value, object] = {}
    for call in calls:
        items = _items_of_lists(call) if call.modules else {}
        for position, read in enumerate(call.reads):
            value = read if read in given else moved.get(read.call)
            if value is None or value in constants:
                continue
            if call.kind is Kind.MOVE and len(call.reads) == 1:
                moved[call] = value
                lines.setdefault(value, None)
            elif lines.get(value) is None:
                lines[value] = (*call.stack, call.site, *map(id, call.modules), items.get(read, position))
    for value, use in lines.items():
        uses[use or value].append(value)
    counts: Counter[str] = Counter()
    inputs: dict[str, Value | list[Value]] = {}
    groups: list[list[Value]] = []
    for values in uses.values():
        are_fields = len({names[value] for value in values if value in names}) == len(values)  # each its own argument
        groups += [[value] for value in values] if are_fields else [values]
    for values in groups:
        name = names.get(values[0], "tensor")
        counts[name] += 1
        key = name if counts[name] == 1 else f"{name}_{counts[name]}"
        written = partial(_written, values, calls, names.get(values[0]))
        inputs[InputKey(key, written)] = values if len(values) > 1 else values[0]
    return inputs


def _written(values: list[Value], calls: list[Call], argument: str | None) -> str:
    """Return an input as the loop has written it at its first use, or else the argument that it reaches."""
    uses = [call for call in calls if values[0] in call.reads]
    with ignoring_failures():
        if text := next(filter(None, (written_as(values[0], call) for call in uses)), None):
            return text.removesuffix("[0]") if len(values) > 1 else text
    function = next((call.function for call in uses if call.kind is not Kind.MOVE), uses[0].function)
    return argument or f"<argument of {name_of(function).strip('_') or type(function).__name__}>"


def _items_of_lists(call: Call) -> dict[Value, tuple[int, int]]:
    """Return a key that is the same for one field of all the samples in a list, as a detector's images or boxes."""
    arguments = [each for each in (*call.args, *call.kwargs.values()) if type(each) in (list, tuple)]
    lengths = Counter(map(len, arguments))
    keys: dict[Value, tuple[int, int]] = {}
    for number, samples in enumerate(arguments):
        fields = list(map(arrays_in, samples))
        # A lone tuple is more likely an RNN's state.
        if (type(samples) is list or lengths[len(samples)] > 1) and len(set(map(len, fields))) == 1:
            keys |= {v: (number, i) for own in fields for i, v in enumerate(own) if isinstance(v, Value)}
    return keys


def _constants(calls: list[Call], given: dict[Value, Any]) -> set[Value]:
    """Return the given values that are no part of the minibatch."""
    arguments = {value for call in calls if call.modules for value in call.reads}
    most_rows = max((math.prod(value.shape[:2]) for value in arguments), default=math.inf)
    sources = {
        v.call.reads[0] for v in given if v.call and v.call.kind is Kind.SELECT and v.shape != v.call.reads[0].shape
    }
    constants = set()
    for value, contents in given.items():
        is_healthy = not isinstance(contents, Tensor) or dispatches_itself(type(contents)) or is_finite(contents)
        if value in sources or (is_healthy and len(value.shape) > 1 and value.shape[0] > most_rows):
            constants.add(value)
    return constants


def _argument_names(calls: list[Call]) -> dict[Value, str]:
    names: dict[Value, str] = {}
    reaches: dict[Call | None, str] = {}
    for call in reversed(calls):
        if isinstance(call.function, nn.Module):
            arguments = dict(zip(_parameters(call.function), call.args, strict=False)) | call.kwargs
            named = [(value, name) for name, argument in arguments.items() for value in arrays_in(argument)]
        else:
            named = [(value, reaches[call]) for value in call.reads[:1] if call in reaches]
        for value, name in reversed(named):
            if isinstance(value, Value):
                names[value] = reaches[value.call] = name
    return names


def _parameters(module: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(unwrapped(module).forward).parameters.values()
    except (TypeError, ValueError):  # TorchScript
        return []
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
