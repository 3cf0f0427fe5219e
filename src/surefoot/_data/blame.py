"""Decides which fetched data is to blame for each bad sample.

A sample's inputs may come from several places: two loaders, a GAN's noise, a mix of rows. Then one of them is
named only if it holds the bad value, or if replays show that the fault goes with it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from surefoot._data.fetches import Fetch
from surefoot._data.matching import Part, Slot, Trace, is_copy, trace_parts
from surefoot._data.tables import is_data
from surefoot._diagnosis.batch_dim import Layout, infer_layout
from surefoot._failures import ignoring_failures
from surefoot._records import Diagnosis
from surefoot._tensors.trees import Node, copy_batch, parse_batch

#: Replays the step on the inputs that its argument makes from the step's, and says whether it fails.
Fails = Callable[[Callable[[Any], Any]], bool]
#: The paths of inputs that come from the same slots, and those slots.
Origin = tuple[frozenset[str], set[Slot]]


@dataclass(frozen=True)
class _Replaced:
    """Makes a batch in which some inputs have a healthy sample's values in place of the bad samples'."""

    paths: frozenset[str]
    bad: tuple[int, ...]
    healthy: int

    def __call__(self, batch: Any) -> Any:
        def copy(path: str, tensor: Tensor) -> Tensor:
            twin = tensor.detach().clone()
            if path in self.paths:
                twin[list(self.bad)] = tensor.detach()[self.healthy]
            return twin.requires_grad_(tensor.requires_grad)

        return copy_batch(batch, copy)


def find_slots(diagnosis: Diagnosis, inputs: Any, fetches: Sequence[Fetch], fails: Fails | None) -> Trace:
    """Return the slots of those samples for which there is proof."""
    samples = diagnosis.samples or []
    answers = [
        _blame(diagnosis, parts, trace_parts(parts, samples, fetches), fails)
        for parts in _readings(parse_batch(inputs), diagnosis.batch_size, samples)
    ]
    agreed = ((sample, [answer[sample] for answer in answers if sample in answer]) for sample in samples)
    return {sample: slots for sample, each in agreed if each and (slots := set.intersection(*each))}


def _readings(batch: Node, size: int | None, samples: Sequence[int]) -> Iterator[list[Part]]:
    """Yield the inputs that may carry the samples, as lists of samples and as stacked ones if both are possible."""
    tensors = {path: leaf for path, leaf in batch.leaves() if is_data(leaf)}
    if not tensors:
        return
    if size is None:
        layout = infer_layout(nn.Module(), batch).layout
        size = layout.size if layout.in_lists else len(max(tensors.values(), key=Tensor.numel))
    if max(samples) >= size:
        return
    entries = Layout(size, (0,), in_lists=True).entries(batch)
    items = {entry.path: entry.sample for entry in entries if entry.sample is not None and entry.path in tensors}
    stacked = [Part(path, tensor, size) for path, tensor in tensors.items() if size in tensor.shape[:2]]
    if size == 1 and not stacked:  # a list of one item
        items = dict.fromkeys(tensors, 0)
    if items:
        listed = [Part(path, tensors[path], size, sample) for path, sample in items.items() if sample in samples]
        yield listed + [part for part in stacked if part.path not in items]
    if items.keys() <= {part.path for part in stacked}:
        yield stacked


def _blame(diagnosis: Diagnosis, parts: list[Part], traces: dict[str, Trace], fails: Fails | None) -> Trace:
    found: Trace = {}
    in_doubt: dict[int, list[Origin]] = {}
    for sample in diagnosis.samples or ():
        own = [part for part in parts if part.sample in (None, sample)]
        origins = _origins({part.path: traces[part.path].get(sample, set()) for part in own})
        if len(origins) == 1 and _are_copies([part for part in own if part.path not in origins[0][0]], origins[0][1]):
            found[sample] = origins[0][1]
        elif origins:
            in_doubt[sample] = origins
    if not in_doubt:
        return found
    bad_values = _bad_values(diagnosis, parts)
    for sample in in_doubt.keys() & bad_values.keys():
        # The bad value itself is here, so the other inputs only help to tell equal batches apart.
        for paths, slots in in_doubt.pop(sample):
            if bad_values[sample] <= paths:
                found[sample] = slots
    if in_doubt and fails and (guilty := _by_replays(diagnosis.samples or (), parts, in_doubt, fails)):
        found |= {sample: slots for sample, origins in in_doubt.items() for paths, slots in origins if paths == guilty}
    return found


def _origins(traced: dict[str, set[Slot]]) -> list[Origin]:
    """Group one sample's inputs by the slots that they have in common."""
    origins: list[Origin] = []
    for path, slots in sorted(traced.items(), key=lambda pair: len(pair[1])):
        at = next((at for at, (_, others) in enumerate(origins) if slots & others), None)
        if at is not None:
            origins[at] = origins[at][0] | {path}, origins[at][1] & slots
        elif slots:
            origins.append((frozenset([path]), slots))
    return origins


def _are_copies(untraced: list[Part], slots: set[Slot]) -> bool:
    """The guard copies a tensor before the loop writes to it, and then the original no longer shows a match."""
    edited = [tensor for fetch in {slot.fetch for slot in slots} for tensor in fetch.edited()] if untraced else []
    return all(any(t.shape == part.tensor.shape and not is_copy(part.tensor, t) for t in edited) for part in untraced)


def _bad_values(diagnosis: Diagnosis, parts: list[Part]) -> dict[int, set[str]]:
    """Return for each sample the inputs that arrived with a bad value for it."""
    samples, blamed = set(diagnosis.samples or ()), diagnosis.path if diagnosis.phase == "input" else None
    found: dict[int, set[str]] = {}
    for part in parts if diagnosis.phase in ("input", None) else ():
        rows = part.rows.detach().movedim(int(part.is_time_first), 0)
        are_bad = torch.isfinite(rows).reshape(len(rows), -1).all(1).logical_not().nonzero()[:, 0].tolist()
        bad = set(are_bad) if part.sample is None else {part.sample for _ in are_bad}
        if part.path == blamed:
            bad = bad or set(part.rows_for(sorted(samples)))  # a finite value may be invalid too
        elif not bad <= samples:  # healthy samples have such values too, as in a mask
            continue
        for sample in bad & samples:
            found.setdefault(sample, set()).add(part.path)
    return found


def _by_replays(
    samples: Sequence[int], parts: list[Part], in_doubt: dict[int, list[Origin]], fails: Fails
) -> frozenset[str] | None:
    """Return the inputs without which the step is healthy, and with which it fails whatever the others are."""
    healthy = next((sample for sample in range(parts[0].size) if sample not in samples), None)
    if healthy is None or any(part.sample is not None or part.is_time_first for part in parts):
        return None
    everything, bad = frozenset(part.path for part in parts), tuple(samples)
    for paths in dict.fromkeys(paths for origins in in_doubt.values() for paths, _ in origins):
        with ignoring_failures():  # a replay may be refused, and then nothing is proven
            if not fails(_Replaced(paths, bad, healthy)) and fails(_Replaced(everything - paths, bad, healthy)):
                return paths
    return None
