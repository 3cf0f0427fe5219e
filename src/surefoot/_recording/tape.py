"""One thread's record of the running step: which call made each tensor, and which wrote to it last."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot._compat import graph
from surefoot._compat.interception import shares_memory, version, without_dispatch_modes
from surefoot._recording.arguments import arrays_in, replace_arrays, results_in
from surefoot._recording.attributes import note_attributes
from surefoot._recording.calls import COPY_LIMIT, Call, Kind, Value, name_of, size_of
from surefoot._recording.frames import current_stack
from surefoot._recording.recording import Batch, CapturedRecording, Recording
from surefoot._state.rng import RNGState

# A GAN's generator runs before the discriminator's backward passes, and is trained after them.
_PASSES_REMEMBERED = 3
# A line whose results reached no loss in this many passes, such as an EMA's or a metric's, is no longer recorded.
_PASSES_UNNEEDED = 3
# What is kept alive for calls that no backward pass has followed.
_MAX_BYTES = 64 * 2**20
# An input that is about to be changed is worth a larger copy. A buffer that is filled row by row is not.
_COPY_LIMITS = {Kind.WRITE: 64 * COPY_LIMIT, Kind.ASSIGN: COPY_LIMIT // 16, Kind.SELECT: -1}


class _Memory:
    """What a tensor shares with its views."""

    __slots__ = ("last_write", "version")

    def __init__(self, array: Any) -> None:
        self.version = _version(array)
        self.last_write: Call | None = None


class _Entry(NamedTuple):
    array: "weakref.ref[Any]"
    value: Value
    memory: _Memory

    @property
    def calls(self) -> list[Call]:
        """The calls that gave the tensor its present contents."""
        return [call for call in (self.value.call, self.memory.last_write) if call]

    @property
    def is_data(self) -> bool:
        return self.value.is_data and not self.memory.last_write


#: The tensors that a running call was given.
Operands = list[tuple[Any, _Entry]]


def _version(array: Any) -> int:
    return version(array) if isinstance(array, Tensor) else 0


class Tape:
    """Holds the calls of the running forward pass, and what came into them from outside. Runs with the mode off.

    A call that is not recorded does no harm: its results count as coming from outside.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._entries: dict[int, _Entry] = {}
        self._carried: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._batch: Batch | None = None
        self._pass = self._nbytes = 0
        #: Whether a value computed in this pass was handed to Python, from where it may come back as a number.
        self._has_exported = False
        self._new_exports: list[Call] = []
        self._nonfinite_export: Call | None = None
        self._needed_sites: set[object] = set()
        self._passes_by_site: Counter[object] = Counter()

    def restart(self, batch: Any = None) -> None:
        """Start a step."""
        self._batch = None
        self.end_pass()
        if batch is not None:
            self._batch = Batch(replace_arrays(batch, self._enter_batch), RNGState.capture())

    def end_pass(self) -> None:
        """Forget all but the batch, and the recent tensors that a backward pass may yet go through."""
        self._pass += bool(self.calls)
        self._passes_by_site.update({call.site for call in self.calls})
        oldest = self._pass - _PASSES_REMEMBERED
        self._forget(
            lambda tensor, calls: (
                getattr(tensor, "grad_fn", None) is not None and calls[-1].first_pass >= oldest
                if calls
                else self._batch is not None
            )
        )

    def forget(self, tensors: list[Tensor]) -> None:
        """Have these tensors count as coming from outside."""
        for tensor in tensors:
            self._entries.pop(id(tensor), None)

    def clear(self) -> None:
        """Let go of every call, and so of the modules that they ran, and refer to no tensor."""
        self._batch = None
        self._forget(lambda *_: False)
        self._carried.clear()

    def _forget(self, is_wanted: Callable[[Any, list[Call]], bool]) -> None:
        entries, self._entries = self._entries, {}
        for key, entry in entries.copy().items():
            if (array := entry.array()) is not None:
                if any(call.uses_model for call in entry.calls):
                    self._carried[key] = array
                if is_wanted(array, entry.calls):
                    drop = partial(self._entries.pop, key)  # a Python callback can lose a signal's error
                    self._entries[key] = entry._replace(array=weakref.ref(array, drop))
        entries.clear()  # it is in a cycle with those callbacks
        self.calls, self._nbytes = [], 0
        self._has_exported, self._new_exports, self._nonfinite_export = False, [], None

    def is_unneeded(self, site: object) -> bool:
        """Return whether the calls from a line have been of no use so far."""
        return site not in self._needed_sites and self._passes_by_site[site] >= _PASSES_UNNEEDED

    def need_site(self, site: object) -> None:
        """Record a line's calls from now on."""
        self._needed_sites.add(site)

    def _need(self, calls: list[Call]) -> None:
        pending = calls + self._new_exports
        self._new_exports = []
        while pending:
            if not (call := pending.pop()).is_needed:
                call.is_needed = True
                self._needed_sites.add(call.site)
                pending += call.after
                pending += [value.call for value in call.reads if value.call]

    def _enter_batch(self, array: Any) -> Value:
        value = self._enter_from_outside(array).value
        value.keep(array, COPY_LIMIT)
        return value

    def _enter(self, array: Any, value: Value, memory: _Memory | None = None) -> _Entry:
        entry = _Entry(weakref.ref(array), value, memory or _Memory(array))
        if isinstance(array, Tensor):  # an array has no version, so it is read afresh each time
            self._entries[id(array)] = entry
        return entry

    def _enter_from_outside(self, array: Any) -> _Entry:
        value = Value(array)
        value.is_data, value.original = not value.requires_grad, weakref.ref(array)
        value.is_carried = self._carried.get(id(array)) is array
        value.keep(array, -1)
        return self._enter(array, value)

    def _find(self, array: Any) -> _Entry | None:
        """Return a tensor's entry, unless it was made or changed where the recording could not see it."""
        entry = self._entries.get(id(array))
        is_known = entry and entry.array() is array and entry.memory.version == _version(array)
        if entry and is_known and (entry.memory.last_write or entry.value.requires_grad == array.requires_grad):
            return entry
        if (node := getattr(array, "grad_fn", None)) is None:
            return None
        # A hook, or an attribute such as an auxiliary loss, has brought it out of a module.
        number = graph.node_number(node)
        if call := next((call for call in reversed(self.calls) if number in call.nodes), None):
            value = Value(array, call)
            value.node = (graph.node_name(node), array.output_nr), number - call.nodes.start
            return self._enter(array, value)
        return None

    def begin(self, function: Any, kind: Kind, is_random: bool, args: Any, kwargs: Any) -> tuple[Call, Operands] | None:
        """Note a call that is about to run, unless a replay should start from its outcome."""
        if self._nbytes > _MAX_BYTES:
            self._forget(lambda tensor, calls: not calls or tensor.requires_grad)
        if kind is Kind.COLLECTIVE or (kind is Kind.ASSIGN and all(map(self._is_data, arrays_in(args)))):
            for array in arrays_in(args) if kind is Kind.COLLECTIVE else args[:1]:
                self._entries.pop(id(array), None)
            return None
        call = Call(function, kind, current_stack(), self._pass)
        operands: Operands = []

        def read(array: Any) -> Any:
            entry = None if isinstance(array, nn.Parameter) else self._find(array)
            if entry is None and isinstance(array, Tensor) and _is_parameter(array):
                call.uses_model = True
                return array
            entry = self._read(array, entry, call)
            operands.append((array, entry))
            return entry.value

        call.args = replace_arrays(args, read)
        call.kwargs = replace_arrays(kwargs, read) if kwargs else {}
        call.follows_export = self._has_exported
        if self._nonfinite_export and any(map(_is_nonfinite, (*args, *kwargs.values()))):
            call.after.append(self._nonfinite_export)
        if is_random:
            call.rng_state = RNGState.capture()
            if isinstance(generator := kwargs.get("generator"), torch.Generator):
                call.generator_state = generator.get_state()
        if kind is Kind.OPAQUE:
            call.uses_model, call.nodes = True, range(graph.nodes_made(), 0)
            if isinstance(function, nn.Module):
                note_attributes(function)
                call.add_module(function)
                call.training = function.training
        self.calls.append(call)
        return call, operands

    def _is_data(self, array: Any) -> bool:
        entry = self._find(array)
        return entry.is_data if entry else not getattr(array, "requires_grad", False)

    def _read(self, array: Any, entry: _Entry | None, call: Call) -> _Entry:
        limit = COPY_LIMIT if call.reads else _COPY_LIMITS.get(call.kind, COPY_LIMIT)
        if entry is None or entry.value.is_overwritten:
            entry = self._enter_from_outside(array)
            self._nbytes += 0 if limit < 0 else size_of(array)
        value = entry.value
        if value.kept is not None and not value.is_copy and size_of(array) <= limit:
            value.keep(array, limit)
        call.reads.append(value)
        for earlier in entry.calls:
            call.first_pass = min(call.first_pass, earlier.first_pass)
            call.uses_model |= earlier.uses_model
        if entry.memory.last_write:
            call.after.append(entry.memory.last_write)
        return entry

    def end(self, call: Call, operands: Operands, result: Any) -> None:
        """Note what a call returned, and what it wrote to."""
        for array, entry in operands:
            is_target = call.kind is Kind.WRITE and call.args and call.args[0] is entry.value
            if (now := _version(array)) != entry.memory.version or is_target:
                entry.memory.version, entry.memory.last_write = now, call
                call.writes.append(entry.value)
        if call.kind is Kind.EXPORT:
            self._note_export(call, operands, result)
            return
        if call.kind is Kind.OPAQUE:
            call.nodes = range(call.nodes.start, graph.nodes_made())
        is_needed = call.kind is Kind.OPAQUE and call.grad_enabled
        for index, array in enumerate(results_in(result)):
            if isinstance(array, Tensor) and not isinstance(array, nn.Parameter):
                is_needed |= array.requires_grad
                if not any(array is operand for operand, _ in operands):
                    self._note_result(array, Value(array, call, index), call, operands)
        if is_needed:
            self._need([call])

    def _note_export(self, call: Call, operands: Operands, result: Any) -> None:
        if call.first_pass == self._pass and not all(entry.is_data for _, entry in operands):
            self._has_exported = True
            self._new_exports.append(call)
            if _is_nonfinite(result):
                self._nonfinite_export = call

    def _note_result(self, tensor: Tensor, value: Value, call: Call, operands: Operands) -> None:
        if (
            call.first_pass < self._pass
            and not value.requires_grad
            and name_of(call.function) in ("detach", "get data")
        ):
            self._carried[id(tensor)] = tensor  # as an RNN's hidden state: this pass starts from it
            return
        views = (e.memory for a, e in operands if isinstance(a, Tensor) and shares_memory(a, tensor))
        memory = next((memory for memory in views if memory.version == version(tensor)), None)
        self._enter(tensor, value, memory)
        if value.requires_grad and not value.shape and memory is None and type(tensor) is Tensor and not tensor.dim():
            with without_dispatch_modes():
                call.scalar = tensor.detach(), version(tensor)
        if call.kind is Kind.SOURCE:
            value.is_data = True
            value.keep(tensor, -1)
            self._nbytes += size_of(tensor)
        elif call.kind is Kind.MOVE:
            value.is_data = not call.uses_model and all(entry.is_data for _, entry in operands)
        elif call.kind is Kind.SELECT and operands and call.args and call.args[0] is call.reads[0]:
            whole, entry = operands[0]
            value.is_data = entry.is_data
            if value.is_data or (not value.requires_grad and value.shape[:1] < entry.value.shape[:1]):
                value.keep(tensor, -1)  # it is copied if it is used
                self._nbytes += 0 if memory else size_of(tensor)
            # The loop may refill it through NumPy, which counts no versions.
            if entry.value.kept is not None and not entry.value.is_copy and 2 * size_of(tensor) > size_of(whole):
                entry.value.keep(whole, COPY_LIMIT)

    def capture(self, tensor: Tensor | None) -> Recording | None:
        """Return the recording of a tensor, or of all the calls of this forward pass."""
        if tensor is None:
            return CapturedRecording(self.calls[:], None, self._batch) if self.calls else None
        if (entry := self._find(tensor)) is None or not entry.calls:
            return None
        self._need(entry.calls)
        return CapturedRecording(entry.calls, entry.value, self._batch)

    def capture_call(self, call: Call) -> Recording:
        """Return the recording of a call that has not returned."""
        return CapturedRecording([call], None, self._batch)


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _is_nonfinite(number: object) -> bool:
    return isinstance(number, float) and not math.isfinite(number)
