"""One thread's record of the running step: which call made each tensor, and which wrote to it last."""

import math
import weakref
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from surefoot._compat import graph
from surefoot._compat.interception import counted_version, detached, shares_memory
from surefoot._recording.arguments import arrays_in, replace_arrays, results_in
from surefoot._recording.attributes import note_attributes
from surefoot._recording.calls import COPY_LIMIT, DETACHING, LARGEST_OWN_DATA_SET, Call, Kind, Value, name_of, size_of
from surefoot._recording.frames import current_stack
from surefoot._recording.recording import Batch, Recording
from surefoot._state.rng import RNGState
from surefoot._tensors.mapped import is_mapped

# A GAN's generator runs before the discriminator's backward passes, and is trained after them.
_PASSES_REMEMBERED = 3
# A line whose results reached no loss in this many passes, such as an EMA's or a metric's, is no longer recorded.
_PASSES_UNNEEDED = 3
# What is kept alive for calls that no backward pass has followed.
_MAX_BYTES, _MAX_DETACHED = 64 * 2**20, 256
# An input that is about to be changed is worth a larger copy. A buffer that is filled row by row is not.
_COPY_LIMITS = {Kind.WRITE: 64 * COPY_LIMIT, Kind.ASSIGN: COPY_LIMIT // 16, Kind.SELECT: -1}
_TAKING = (Kind.SELECT, Kind.SOURCE, Kind.MOVE)
_call, _site = attrgetter("call"), attrgetter("site")


class _Memory:
    """What a tensor shares with its views."""

    #: None for an array or an inference tensor, which count no writes and so are read afresh each time.
    version: int | None = None
    last_write: Call | None = None


#: A tensor, weakly held, with its value and its memory.
_Entry = tuple["weakref.ref[Any]", Value, _Memory]
#: The tensors that a running call was given.
Operands = list[tuple[Any, Value, _Memory]]


@dataclass(slots=True)
class Outermost:
    """A call from the loop's own code that has yet to return."""

    function: Any
    kind: Kind
    args: Any
    kwargs: Any
    is_random: bool = True
    #: Where the mode saw it.
    site: object = None
    #: For a module, whether it is a listener's.
    is_ours: bool = False
    is_compiled: bool = False
    record: tuple[Call, Operands] | None = None


class Tape:
    """Holds the calls of the running forward pass, and what came into them from outside. Runs with the mode off.

    A call that is not recorded does no harm: its results count as coming from outside.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._entries: dict[int, _Entry] = {}
        #: What the model has computed in earlier passes, and what has been detached in this one, unrecorded.
        self._carried: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._detached: deque[weakref.ref[Tensor]] = deque(maxlen=_MAX_DETACHED)
        #: Whether the model has been given such a tensor. Only then are they followed through every call.
        self.has_state = False
        self.batch: Batch | None = None
        self._pass = self._nbytes = 0
        #: That of the first tensor that a model was given in this pass.
        self.input_shape: tuple[int, ...] = ()
        #: Whether a value computed in this pass was handed to Python, from where it may come back as a number.
        self._has_exported = False
        self._new_exports: list[Call] = []
        self._nonfinite_export: Call | None = None
        self._needed_sites: set[object] = set()
        self._passes_by_site: Counter[object] = Counter()
        #: The lines whose calls have been of no use so far.
        self.unneeded_sites: set[object] = set()

    def restart(self, batch: Any = None) -> None:
        """Start a step."""
        self.batch = None
        self.end_pass()
        if batch is not None:
            self.batch = Batch(replace_arrays(batch, self._enter_batch), RNGState.capture())

    def end_pass(self) -> None:
        """Forget all but the batch, and the recent tensors that a backward pass may yet go through."""
        self._pass += bool(self.calls)
        for site in set(map(_site, self.calls)) - self._needed_sites:
            self._passes_by_site[site] += 1
            if self._passes_by_site[site] >= _PASSES_UNNEEDED:
                self.unneeded_sites.add(site)
        self._forget(since_pass=self._pass - _PASSES_REMEMBERED, keeps_inputs=self.batch is not None)

    def tensors(self) -> list[Any]:
        """Return those that the loop has handled and still has."""
        return [array for reference, _, _ in list(self._entries.values()) if (array := reference()) is not None]

    def forget(self, tensors: list[Tensor]) -> None:
        """Have these tensors count as coming from outside."""
        for tensor in tensors:
            self._entries.pop(id(tensor), None)

    def note_moved(self, source: Tensor, result: Tensor) -> None:
        """Take in a `detach` or a copy that is not recorded, since the loop may keep its result, as a hidden state."""
        reference, value, _ = self._entries.get(id(source), (None, None, None))
        is_result = reference and reference() is source and value and value.call and value.call.uses_trained_model
        if self._carried.get(id(source)) is source:
            self._carried[id(result)] = result
        elif is_result or source.grad_fn or id(source) in map(id, map(weakref.ref.__call__, self._detached)):
            self._detached.append(weakref.ref(result))

    def note_computed(self, kind: Kind, args: Any, result: Any) -> None:
        """Do the same for any call, such as one that multiplies the state by a mask."""
        if kind is not Kind.SOURCE:
            for source in arrays_in(args[:1] if kind in _TAKING else args):
                for each in results_in(result):
                    if isinstance(source, Tensor) and isinstance(each, Tensor):
                        self.note_moved(source, each)

    def clear(self) -> None:
        """Let go of every call, and so of the modules that they ran, and refer to no tensor."""
        self.batch = None
        self._forget(since_pass=math.inf, keeps_inputs=False)
        self._carried.clear()

    def _forget(self, *, since_pass: float, keeps_inputs: bool) -> None:
        entries, self._entries = self._entries, {}
        for key, (reference, value, memory) in entries.copy().items():
            if (array := reference()) is None:
                continue
            last = memory.last_write or value.call
            if last and (last.uses_trained_model or last.uses_state or (value.call or last).uses_trained_model):
                self._carried[key] = array
            if array.grad_fn is not None and last.first_pass >= since_pass if last else keeps_inputs:
                drop = partial(self._entries.pop, key)  # a Python callback can lose a signal's error
                self._entries[key] = weakref.ref(array, drop), value, memory
        while self._detached:
            if (array := self._detached.pop()()) is not None:
                self._carried[id(array)] = array
        entries.clear()  # it is in a cycle with those callbacks
        self.calls, self._nbytes, self.input_shape = [], 0, ()
        self._has_exported, self._new_exports, self._nonfinite_export = False, [], None

    def need_site(self, site: object) -> None:
        """Record a line's calls from now on."""
        self._needed_sites.add(site)
        self.unneeded_sites.discard(site)

    def _need(self, calls: list[Call]) -> None:
        pending, self._new_exports = calls + self._new_exports, []
        while pending:
            if not (call := pending.pop()).is_needed:
                call.is_needed = True
                if call.site not in self._needed_sites:
                    self.need_site(call.site)
                pending += call.after
                pending += filter(None, map(_call, call.reads))

    def _enter_batch(self, array: Any) -> Value:
        return self._enter_from_outside(array, COPY_LIMIT)[0]

    def _enter_from_outside(self, array: Any, limit: float) -> tuple[Value, _Memory]:
        value, memory = Value(array), _Memory()
        value.is_data, value.original = not value.requires_grad, weakref.ref(array)
        value.is_carried = self._carried.get(id(array)) is array
        value.keep(array, limit)
        if isinstance(array, Tensor) and not array.is_inference():
            memory.version = counted_version(array)
            self._entries[id(array)] = value.original, value, memory
        return value, memory

    def _find(self, array: Any) -> tuple[Value, _Memory] | None:
        """Return a tensor's value and memory, unless it was made or changed where the recording could not see it."""
        if entry := self._entries.get(id(array)):
            reference, value, memory = entry
            is_same = id(reference()) == id(array) and memory.version == counted_version(array)
            if is_same and (memory.last_write or value.requires_grad == array.requires_grad):
                return value, memory
        if (node := getattr(array, "grad_fn", None)) is None:
            return None
        # A hook, or an attribute such as an auxiliary loss, has brought it out of a module.
        number = graph.node_number(node)
        if call := next((call for call in reversed(self.calls) if number in call.nodes), None):
            value, memory = Value(array, call), _Memory()
            value.node = (graph.node_name(node), array.output_nr), number - call.nodes.start
            memory.version = counted_version(array)
            self._entries[id(array)] = weakref.ref(array), value, memory
            return value, memory
        return None

    def begin(self, running: Outermost) -> tuple[Call, Operands] | None:
        """Note a call that is about to run, unless a replay should start from its outcome."""
        function, kind, args, kwargs = running.function, running.kind, running.args, running.kwargs
        if self._nbytes > _MAX_BYTES:
            self._forget(since_pass=-math.inf, keeps_inputs=True)
        if kind is Kind.COLLECTIVE or (kind is Kind.ASSIGN and all(map(self._is_data, arrays_in(args)))):
            self.forget(arrays_in(args) if kind is Kind.COLLECTIVE else args[:1])
            return None
        # What is taken from a mapped file is copied when it is used, and the rest of the file never.
        if kind in _TAKING and args and id(args[0]) not in self._entries and is_mapped(args[0]):
            return None
        call = Call(function, kind, current_stack(), self._pass, running.site)
        operands: Operands = []
        read = partial(self._read, call, operands)
        call.args = replace_arrays(args, read)
        call.kwargs = replace_arrays(kwargs, read) if kwargs else {}
        call.follows_export = self._has_exported
        if self._nonfinite_export and any(map(_is_nonfinite, (*args, *kwargs.values()))):
            call.after.append(self._nonfinite_export)
        if running.is_random:
            call.rng_state = RNGState.capture()
            if isinstance(generator := kwargs.get("generator"), torch.Generator):
                call.generator_state = generator.get_state()
        if kind is Kind.OPAQUE:
            call.uses_model, call.nodes = True, range(graph.nodes_made(), 0)
            call.uses_trained_model |= running.is_ours
            self.has_state |= running.is_ours and call.uses_state
            if isinstance(function, nn.Module):
                note_attributes(function)
                call.add_module(function, is_ours=running.is_ours)
                call.training = function.training
                if call.reads and not self.input_shape and (running.is_ours or call.grad_enabled):
                    self.input_shape = call.reads[0].shape
        self.calls.append(call)
        return call, operands

    def _is_data(self, array: Any) -> bool:
        found = self._find(array)
        return found[0].is_data and not found[1].last_write if found else not getattr(array, "requires_grad", False)

    def _read(self, call: Call, operands: Operands, array: Any) -> Any:
        """Return what stands for an argument in a call: its value, or a parameter itself."""
        is_parameter = type(array) is not Tensor and isinstance(array, nn.Parameter)
        is_new = is_parameter or (id(array) not in self._entries and getattr(array, "grad_fn", None) is None)
        found = None if is_new else self._find(array)
        if is_parameter or (found is None and getattr(array, "requires_grad", False) and array.is_leaf):
            call.uses_model = True
            return array
        limit = COPY_LIMIT if call.reads else _COPY_LIMITS.get(call.kind, COPY_LIMIT)
        if found is None or (found[0].kept is not None and found[0].is_overwritten):
            found = self._enter_from_outside(array, limit)
            self._nbytes += 0 if limit < 0 else found[0].nbytes
        value, memory = found
        if value.kept is not None and not value.is_copy and value.nbytes <= limit:
            value.keep(array, limit)
        call.reads.append(value)
        call.uses_state |= value.is_carried
        operands.append((array, value, memory))
        for earlier in filter(None, (value.call, memory.last_write)):
            call.first_pass = min(call.first_pass, earlier.first_pass)
            call.uses_model |= earlier.uses_model
            call.uses_trained_model |= earlier.uses_trained_model
            call.uses_state |= earlier.uses_state
            call.borrows |= earlier.borrows
        if memory.last_write:
            call.after.append(memory.last_write)
        return value

    def end(self, call: Call, operands: Operands, result: Any) -> None:
        """Note what a call returned, and what it wrote to."""
        given = set()
        for array, value, memory in operands:
            given.add(id(array))
            is_target = call.kind is Kind.WRITE and call.args and call.args[0] is value
            if (now := None if memory.version is None else counted_version(array)) != memory.version or is_target:
                memory.version, memory.last_write = now, call
                call.writes.append(value)
        if call.kind is Kind.EXPORT:
            self._note_export(call, operands, result)
            return
        if call.kind is Kind.OPAQUE:
            call.nodes = range(call.nodes.start, graph.nodes_made())
        is_needed = call.kind is Kind.OPAQUE and call.grad_enabled
        for index, array in enumerate([result] if type(result) is Tensor else results_in(result)):
            is_tensor = type(array) is Tensor or (isinstance(array, Tensor) and not isinstance(array, nn.Parameter))
            if is_tensor and not array.is_inference():
                is_needed |= array.requires_grad
                if id(array) not in given:
                    self._note_result(array, Value(array, call, index), call, operands)
        if is_needed:
            self._need([call])

    def _note_export(self, call: Call, operands: Operands, result: Any) -> None:
        if call.first_pass == self._pass and not _are_data(operands):
            self._has_exported = True
            self._new_exports.append(call)
            if _is_nonfinite(result):
                self._nonfinite_export = call

    def _note_result(self, tensor: Tensor, value: Value, call: Call, operands: Operands) -> None:
        if call.first_pass < self._pass and not value.requires_grad and name_of(call.function) in DETACHING:
            self._carried[id(tensor)] = tensor  # as an RNN's hidden state: this pass starts from it
            return
        now, shared = counted_version(tensor), None
        for array, _, memory in operands:
            if not shared and memory.version == now and shares_memory(array, tensor):
                shared = memory
        memory = shared or _Memory()
        memory.version = now
        self._entries[id(tensor)] = weakref.ref(tensor), value, memory
        call.uses_trained_model |= value.requires_grad
        is_term = value.requires_grad and value.shape in ((), (1,)) and not shared
        if is_term and type(tensor) is Tensor and not tensor.is_nested:
            call.scalars += ((detached(tensor, copy=False), value.index, now),)
        if call.kind is Kind.SOURCE:
            value.is_data = True
            value.keep(tensor, -1)
            self._nbytes += value.nbytes
        elif call.kind is Kind.MOVE:
            value.is_data = not call.uses_model and _are_data(operands)
        elif call.kind is Kind.SELECT and operands and call.args and call.args[0] is call.reads[0]:
            array, whole, _ = operands[0]
            value.is_data = _are_data(operands[:1])
            if value.is_data or (not value.requires_grad and value.shape[:1] < whole.shape[:1]):
                value.keep(tensor, -1)  # it is copied if it is used
                self._nbytes += 0 if shared else value.nbytes
            # The loop may refill it through NumPy, which counts no versions.
            if whole.kept is not None and not whole.is_copy and 2 * size_of(tensor) > whole.nbytes:
                whole.keep(array, COPY_LIMIT)
            call.borrows |= whole.nbytes > LARGEST_OWN_DATA_SET

    def capture(self, tensor: Tensor | None) -> Recording | None:
        """Return the recording of a tensor, or of all the calls of this forward pass."""
        if tensor is None:
            return Recording(self.calls[:], None, self.batch) if self.calls else None
        value, memory = self._find(tensor) or (None, None)
        if not (value and memory and (calls := list(filter(None, (value.call, memory.last_write))))):
            return None
        if self._new_exports or not (calls[0].is_needed and calls[-1].is_needed):
            self._need(calls)
        return Recording(calls, value, self.batch)

    def capture_call(self, call: Call) -> Recording:
        """Return the recording of a call that has not returned."""
        return Recording([call], None, self.batch)


def _are_data(operands: Operands) -> bool:
    return all(value.is_data and not memory.last_write for _, value, memory in operands)


def _is_nonfinite(number: object) -> bool:
    return isinstance(number, float) and not math.isfinite(number)
