"""What is known about the memory of each tensor: where its non-finite values came from, and what wrote it.

Both are kept by storage, so that they apply to every view, and weakly, so that they keep no tensor alive.
Taint applies only to elements that are still non-finite when it is read, so it is never cleared.
"""

import math
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from surefoot._compat.dispatch import Call, dense_parts, is_dense
from surefoot._diagnosis.batch_dim import Entry
from surefoot._diagnosis.kept_tensors import tensor_attributes
from surefoot._diagnosis.provenance import Kind, Origin, Producer, Provenance, may_be_mask, nonfinite_elements
from surefoot._diagnosis.reads import Reads
from surefoot._diagnosis.sample_axes import Along, SampleAxes, Tag
from surefoot._diagnosis.sites import Site
from surefoot._records.input_names import input_name
from surefoot._replay import RecordedStep
from surefoot._state.modules import without_fsdp
from surefoot._tensors.scan import is_finite, nonfinite_among
from surefoot._tensors.trees import join

#: A provenance and the elements that have it; None for all the non-finite ones.
TaintedElements = tuple[Provenance, Tensor | None]

_MAX_SOURCES = 256
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CASTS = ("_to_copy", "clone")
_KEEPS_COUNT = (*_CASTS, "sum", "cumsum", "add", "sub", "rsub", "mul", "mm", "bmm", "cat", "stack", "index")


@dataclass
class _Taint:
    #: The first is None if values were bad before any traced operation wrote to the storage.
    sources: list[Provenance | None]
    #: An index into `sources` for each element of the storage. Most storages have one source, and need none.
    owners: Tensor | None = None

    def window(self, tensor: Tensor) -> Tensor | None:
        """Return the indices for a tensor's elements, also where it views complex numbers as real ones."""
        if self.owners is None:
            return None
        owners, size = self.owners, _capacity(tensor)
        if size != len(owners):
            owners = owners[torch.arange(size, device=owners.device) * len(owners) // size]
        return owners.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def number(self, source: Provenance) -> int:
        for number, known in enumerate(self.sources):
            if known and known.origin.identity == source.origin.identity:
                self.sources[number] = known.join(source)
                return number
        if len(self.sources) < _MAX_SOURCES:
            self.sources.append(source)
        return len(self.sources) - 1


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


class TaintMap:
    """The provenance of the non-finite values in dense tensors."""

    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._taints: WeakKeyDictionary[torch.UntypedStorage, _Taint] = WeakKeyDictionary()

    def read(self, tensor: Tensor) -> list[tuple[Provenance | None, Tensor | None]]:
        """Return where a tensor's non-finite values came from; None where no traced operation wrote them."""
        taint = self._taints.get(tensor.untyped_storage())
        if taint is None or (owners := taint.window(tensor)) is None:
            return [(taint.sources[0] if taint else None, None)]
        kinds = tuple(source and source.origin.kind for source in taint.sources)
        are_present = self._reads.flags(torch.stack([(owners == n).any() for n in range(len(kinds))]), kinds)
        return [(source, owners == n) for n, source in enumerate(taint.sources) if are_present[n]]

    def write(self, tensor: Tensor, parts: list[TaintedElements]) -> None:
        """Record where a tensor's non-finite values came from, leaving the rest of its storage as it was."""
        storage, capacity = tensor.untyped_storage(), _capacity(tensor)
        if tensor.numel() >= capacity:
            taint = self._taints[storage] = _Taint([parts[0][0]])
            parts = parts[1:]
        else:
            taint = self._taints.setdefault(storage, _Taint([None]))
        if not parts:
            return
        whole = tensor.as_strided((capacity,), (1,), 0)
        known = taint.window(whole)
        taint.owners = torch.zeros_like(whole, dtype=torch.uint8) if known is None else known
        for source, elements in parts:
            owners = taint.owners.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            if elements is None:
                owners.fill_(taint.number(source))
            else:
                owners.masked_fill_(elements, taint.number(source))

    def earliest_fault(self) -> Origin | None:
        """Return the first origin, other than a mask or uninitialised memory, whose tensors are still alive."""
        sources = [source for taint in self._taints.values() for source in taint.sources if source]
        faults = [source for source in sources if source.origin.is_own]
        return min(faults, key=lambda source: source.precedence).origin if faults else None


def mark_uninitialised(tensor: Tensor) -> None:
    """Give the non-finite values in new memory a NaN with all bits set, to tell them from values written later."""
    if integer := _INTEGERS.get(tensor.element_size()):
        whole = tensor.as_strided((_capacity(tensor),), (1,), 0)
        whole.view(integer).masked_fill_(nonfinite_elements(whole), -1)


def written_elements(tensor: Tensor) -> Tensor:
    """Return the non-finite elements that have changed since `mark_uninitialised`."""
    integer = _INTEGERS.get(tensor.element_size())
    return nonfinite_elements(tensor) & (tensor.view(integer) != -1 if integer else False)


class ProducerMap:
    """What wrote each tensor, which tells a zero standard deviation from a zero count, and data from weights."""

    def __init__(self) -> None:
        self._producers: WeakKeyDictionary[torch.UntypedStorage, Producer] = WeakKeyDictionary()

    def knows(self, tensor: Tensor) -> bool:
        """Return whether the trace has looked at this tensor's memory before."""
        return is_dense(tensor) and tensor.untyped_storage() in self._producers

    def of(self, tensor: Tensor) -> Producer:
        known = self._producers[tensor.untyped_storage()] if self.knows(tensor) else None
        producer = known or Producer(uses_weights=tensor.requires_grad)
        return producer if tensor.is_floating_point() or tensor.is_complex() else producer._replace(is_count=True)

    def write(self, tensor: Tensor, producer: Producer) -> None:
        for part in dense_parts(tensor):
            self._producers[part.untyped_storage()] = producer

    def follow(self, call: Call, outputs: list[Tensor], allocation: Site | None) -> None:
        """Record the producer of a call's outputs."""
        op, inputs = call.op.name, [self.of(tensor) for tensor in call.inputs()]
        producer = Producer(
            op,
            uses_weights=any(each.uses_weights for each in inputs),
            is_count=op in _KEEPS_COUNT and all(each.is_count for each in inputs),
            has_no_labels=_ignores_all_labels(call) or any(each.has_no_labels for each in inputs),
            allocation=allocation,
        )
        for output in outputs:
            self.write(output, inputs[0]._replace(allocation=None) if op in _CASTS else producer)


def _ignores_all_labels(call: Call) -> bool:
    is_loss = call.op.name in ("nll_loss_forward", "nll_loss2d_forward")
    return (
        is_loss
        and call.named["target"].numel() > 0
        and bool((call.named["target"] == call.named["ignore_index"]).all())
    )


class InitialTaint:
    """Taints the non-finite values that a step starts from, and tags the samples in its batch."""

    def __init__(self, taint: TaintMap, producers: ProducerMap, axes: SampleAxes) -> None:
        self._taint, self._producers, self._axes = taint, producers, axes
        #: The batch's NumPy arrays and Python numbers that are not finite, with their non-finite elements.
        self._arrays: list[tuple[Provenance, Tag, Tensor]] = []
        #: The parameters whose infinity, such as a CRF's forbidden transition, is a fault only if it does harm.
        self.masking_parameters: set[str] = set()
        self._inputs: Any = None
        self._carried: set[str] = set()

    def add_module(self, module: nn.Module, prefix: str = "") -> None:
        embeddings = (each for each in module.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag)))
        tables = {id(p) for each in embeddings for name, p in each.named_parameters() if name == "weight"}
        attributes = {each.name: each for each in tensor_attributes(module, prefix)}
        kept = [(name, each.tensor) for name, each in attributes.items()]
        for name, _, part in self._nonfinite_parts([*kept, *nn.Module.named_buffers(module, prefix)]):
            self._taint_state(name, part, may_mask=True, attribute=attributes.get(name))
        self.add_parameters(dict(nn.Module.named_parameters(module, prefix)), tables)

    def add_parameters(self, named: dict[str, Tensor], tables: Container[int] = ()) -> None:
        """`tables` has the ids of the embedding tables."""
        for name, parameter, part in self._nonfinite_parts(named.items(), are_parameters=True):
            may_mask = not parameter.requires_grad
            self._taint_state(name, part, may_mask, rows=_nonfinite_rows(part) if id(part) in tables else ())
            if may_be_mask(part) or (may_mask and not part.isnan().any()):
                self.masking_parameters.add(name)
        gradients = ((f"{name}.grad", p.grad) for name, p in named.items() if p.grad is not None)
        for name, _, part in self._nonfinite_parts(gradients):
            self._taint_state(name, part, may_mask=False)

    def _nonfinite_parts(
        self, named: Iterable[tuple[str, Tensor]], *, are_parameters: bool = False
    ) -> list[tuple[str, Tensor, Tensor]]:
        """Give the tensors their names, and return each part that is not finite with its name and its tensor."""
        known = [(without_fsdp(name), tensor) for name, tensor in named if not nn.parameter.is_lazy(tensor)]
        for name, tensor in known:
            self._producers.write(tensor, Producer(name=name, uses_weights=are_parameters or tensor.requires_grad))
        parts = nonfinite_among((pair, part) for pair in known for part in dense_parts(pair[1]))
        return [(name, tensor, part) for (name, tensor), part in parts]

    def _taint_state(self, name: str, part: Tensor, may_mask: bool, **fields: Any) -> None:
        source = Provenance(Origin.found_in(part, Kind.STATE, name=name, **fields))
        self._taint.write(part, [(source.presuming_mask(part) if may_mask else source, None)])

    def add_batch(self, entries: Iterable[Entry], step: RecordedStep) -> None:
        self._inputs, self._carried = step.inputs, step.carried
        for path, value, axis, sample in entries:
            tag = sample if axis is None else Along(axis, 1)
            if isinstance(value, Tensor):
                self._axes.mark(value, tag)
                self._producers.write(value, self._producers.of(value))
                for part in filterfalse(is_finite, dense_parts(value)):
                    self._taint.write(part, [(self._input(path, part, tag if part is value else None), None)])
            elif isinstance(value, np.ndarray):
                if value.dtype.kind == "f" and not np.isfinite(value).all():
                    self._add_array(path, torch.from_numpy(value.astype(float)), tag)
            else:
                for indices, number in _nonfinite_numbers(value):
                    place = join(path, ".".join(map(str, indices))) if indices else path
                    self._add_array(place, torch.tensor(number, device="cpu"), sample if axis is None else indices[0])

    def _add_array(self, path: str, values: Tensor, tag: Tag) -> None:
        self._arrays.append((self._input(path, values, tag), tag, nonfinite_elements(values).flatten()))

    def _input(self, path: str, tensor: Tensor, tag: Tag) -> Provenance:
        samples = self._axes.samples_of(tag, nonfinite_elements(tensor))
        written, is_result = input_name(self._inputs, path), path in self._carried
        origin = Origin.found_in(tensor, Kind.INPUT, name=path, written=written, is_result=is_result)
        return Provenance(origin, samples=samples).presuming_mask(tensor)

    def array_behind(self, tensor: Tensor) -> Provenance | None:
        """Return the provenance of the batch's array or numbers that a new tensor was made from, if one fits."""
        elements = nonfinite_elements(tensor).flatten().cpu()
        for source, tag, known in self._arrays:
            if torch.equal(known, elements):
                self._axes.mark(tensor, tag)
                return source
        numbers = [source for source, tag, _ in self._arrays if isinstance(tag, int)]
        if not numbers or not tensor.isnan().any():
            return None
        # Numbers of several entries cannot be told apart once they are in a tensor.
        is_all = int(elements.count_nonzero()) == sum(int(known.count_nonzero()) for *_, known in self._arrays)
        samples = frozenset[int]().union(*(source.samples or () for source in numbers))
        return replace(numbers[0], samples=samples if is_all else None)

    def number_behind(self, number: complex) -> Provenance | None:
        """Return the provenance of the batch's own number, if it has one equal to a non-finite argument."""
        singles = ((source, source.origin.record) for source, *_ in self._arrays)
        return next((source for source, r in singles if r and r.total == 1 and repr(r.result) == repr(number)), None)


def _nonfinite_rows(table: Tensor) -> tuple[int, ...]:
    """Return an embedding table's non-finite rows, unless they are most of it: then no token is at fault."""
    rows = nonfinite_elements(table).any(1).nonzero().flatten().tolist()
    return tuple(rows) if 2 * len(rows) < len(table) else ()


def _nonfinite_numbers(value: Any) -> Iterator[tuple[tuple[int, ...], float]]:
    """Yield the indices and value of each non-finite number in nested lists."""
    if isinstance(value, (float, np.floating)) and not math.isfinite(value):
        yield (), float(value)
    elif isinstance(value, (list, tuple)):
        with suppress(TypeError, OverflowError):
            if math.isfinite(sum(value)):  # far faster than a loop
                return
        for index, item in enumerate(value):
            yield from (((index, *indices), number) for indices, number in _nonfinite_numbers(item))
