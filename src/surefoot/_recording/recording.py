"""A recorded step, in the form that `diagnose` takes."""

import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surefoot._compat.compiler import uncompiled
from surefoot._compat.cuda import has_cudnn_dropout
from surefoot._compat.interception import version
from surefoot._recording.arguments import arrays_in, replace_arrays
from surefoot._recording.attributes import changed_attributes
from surefoot._recording.calls import LARGEST_OWN_DATA_SET, Call, Kind, Value, ancestors, size_of
from surefoot._recording.inputs import fit_to_batch, name_inputs, starting_values
from surefoot._recording.replay import Replay
from surefoot._records.text import short_path
from surefoot._replay import RecordedStep
from surefoot._state.rng import RNGState
from surefoot._tensors.scan import has_nan, is_finite, which_finite
from surefoot._tensors.trees import leaves

COMPILED = "compiled code is replayed eagerly"


class Batch(NamedTuple):
    """A batch that the loop was handed, with `Value`s for its tensors, and the RNG state at that moment."""

    values: Any
    rng_state: RNGState


class _Plan(NamedTuple):
    calls: list[Call]
    #: The contents of all that the calls start from.
    given: dict[Value, Any]
    #: The inputs' structure, with `Value`s for their tensors.
    inputs: Any
    batch: Batch | None


class Recording(RecordedStep):
    """The calls that lead to `roots`. Nothing is worked out before it is asked for.

    Without a `result`, the loss is the last value that is not finite, among those from which nothing was computed.
    """

    def __init__(self, roots: list[Call], result: Value | None, batch: Batch | None) -> None:
        self._roots, self._result, self._batch = roots, result, batch

    def __bool__(self) -> bool:
        return bool(self._roots)

    def outlive_step(self, owns: Callable[[nn.Module], bool]) -> None:
        """Become empty, and false, once the program frees a data set that it read or a model that is not ours."""
        if not (self._roots and (self._roots[0].borrows or self._roots[-1].borrows)):
            return
        borrowed: list[Any] = []
        for call in ancestors(self._roots):
            if call.kind is Kind.SELECT and call.reads and (whole := call.reads[0]).original and not whole.is_copy:
                borrowed += [whole.original()] * (size_of(whole.kept) > LARGEST_OWN_DATA_SET)
            for module in call.modules:
                if not owns(module) and any(nn.Module.named_parameters(module)):
                    call.hold_weakly(module)
                    borrowed.append(module)
        empty = partial(_empty, weakref.ref(self))
        self._borrowed = [weakref.ref(each, empty) for each in borrowed if each is not None]

    @cached_property
    def _plan(self) -> _Plan:
        if self._batch:
            calls, given = self._start(set(arrays_in(self._batch.values)))
            if (inputs := fit_to_batch(self._batch.values, calls, given)) is not None:
                return _Plan(calls, given, inputs, self._batch)
        calls, given = self._start(set())
        return _Plan(calls, given, name_inputs(calls, given), None)

    def _start(self, batch: set[Value]) -> tuple[list[Call], dict[Value, Any]]:
        starts = starting_values(self._roots, batch)
        calls = ancestors(self._roots, starts.__contains__)
        read = dict.fromkeys(value for call in calls for value in call.reads)
        return calls, {value: _contents(value) for value in read if value in starts or not value.call}

    @cached_property
    def inputs(self) -> Any:
        _, given, inputs, batch = self._plan
        originals = iter(arrays_in(batch.values if batch else inputs))

        def contents(value: Value) -> Any:
            array, was_numpy = given.get(value, value.kept), isinstance(next(originals).dtype, np.dtype)
            return array.numpy() if was_numpy and isinstance(array, Tensor) and array.is_cpu else array

        return replace_arrays(inputs, contents)

    @cached_property
    def rng_state(self) -> RNGState:  # type: ignore[override]
        holders = (self._plan.batch, *self._plan.calls)
        return next((each.rng_state for each in holders if each and each.rng_state), None) or RNGState.capture()

    def loss_fn(self, model: nn.Module, inputs: Any) -> Tensor:
        """Run the calls on the modules and parameters that they first ran on, as these are now."""
        plan = self._plan
        present = arrays_in(_kept_items(plan.inputs, inputs, self._samples) if self._samples else plan.inputs)
        absent = set(arrays_in(plan.inputs)).difference(present)
        given = plan.given | dict(zip(present, arrays_in(inputs), strict=True))
        if isinstance(model, nn.Module):  # a method other than `forward` has read its module's buffers
            buffers = {id(buffer): buffer for buffer in model.buffers()}
            given |= {v: buffers[id(v.original())] for v in given if v.original and id(v.original()) in buffers}
        replay = Replay(plan.calls, given, model, redraws=self._redraws, absent=absent)
        if self._result:
            loss = replay.value(self._result)
            self.terms = replay.terms
        else:
            last = replay.last_values() or [torch.zeros(())]
            loss = next((t for t in reversed(last) if has_nan(t) or (t.numel() == 1 and not is_finite(t))), last[-1])
            loss = loss.detach()
        return loss if loss.numel() == 1 else loss.float().mean()

    @property
    def modules(self) -> list[nn.Module]:
        return list({id(module): module for call in self._plan.calls for module in call.modules}.values())

    @property
    def code(self) -> list[Any]:
        calls = self._plan.calls
        arguments = [argument for call in calls for argument in (*call.args, *call.kwargs.values())]
        arguments = replace_arrays(arguments, lambda array: None if isinstance(array, Value) else array)
        return [*(call.function for call in calls if call.kind is Kind.OPAQUE), *self.modules, *arguments]

    @property
    def holders(self) -> list[Call]:
        return [call for call in self._plan.calls if call.kind is Kind.OPAQUE]

    @property
    def place(self) -> str | None:
        """The line that computed the first scalar that is not finite, or else the result. Syncs."""
        calls = ancestors(self._roots)
        terms = [(call, term) for call in calls for term, _, then in call.scalars if version(term) == then]
        are_finite = which_finite(term for _, term in terms)
        bad = (call for (call, _), is_ok in zip(terms, are_finite, strict=True) if not is_ok)
        stack = next(bad, calls[-1]).stack
        return f"{short_path(stack[-1][0].co_filename)}:{stack[-1][1]}" if stack else None

    def set_loss(self, value: Tensor | None) -> None:
        """Write a value to the loop's loss tensor, or given None, zero to it and to its terms."""
        for call in ancestors(self._roots):
            for term, index, _ in call.scalars:
                if value is None:
                    term.data.zero_()
                elif self._result and (call, index) == (self._result.call, self._result.index):
                    term.data.copy_(value.detach().view_as(term))

    @property
    def is_complete(self) -> bool:
        """Whether a replay reads the step's own inputs, and reaches all the parameters that the step did."""
        return bool(self) and not any(self._missing())

    def uses(self, parameters: list[Tensor]) -> bool:
        """Return whether the step reads one of these parameters outside its `modules`."""
        used = [array for call in self._plan.calls for array in arrays_in((call.args, call.kwargs))]
        return not set(map(id, parameters)).isdisjoint(map(id, used))

    @property
    def carried(self) -> set[str]:
        return {path for path, value in leaves(self._plan.inputs) if isinstance(value, Value) and value.is_carried}

    @property
    def gap(self) -> str | None:
        return next(self._gaps(), None)

    def _missing(self) -> Iterator[str]:
        given = self._plan.given
        if any(value.is_overwritten for value in given):
            yield "an input that was too large to copy has been overwritten"
        if any(value.requires_grad and not value.call for value in given):
            yield "a tensor with a gradient was computed where the recording could not see it"

    def _gaps(self) -> Iterator[str]:
        calls = self._plan.calls
        yield from self._missing()
        if any(call.follows_export for call in calls):
            yield "a value left PyTorch during the step, through .item(), .tolist() or .numpy()"
        yield from (call.gap for call in calls if call.gap)
        values = (self._result, *(value for call in calls for value in call.reads))
        if any(value and value.node and value.call and value.call.autocast for value in values):
            yield "under autocast, a tensor left a module through a hook or an attribute"
        if any(uncompiled(module) is not module for module in self.modules):
            yield COMPILED
        if any(map(has_cudnn_dropout, self.modules)):
            yield "cuDNN draws new masks for an RNN's dropout"
        for module in self.modules:
            yield from (f"{name} carries a tensor from one call to the next" for name in changed_attributes(module))

    @property
    def nbytes(self) -> int:
        """Roughly the memory that the recording keeps alive."""
        return sum(map(size_of, self._kept()))

    @property
    def is_on_device(self) -> bool:
        """Whether most of that memory is an accelerator's."""
        sizes = [size_of(kept) * (-1 if getattr(kept, "is_cpu", True) else 1) for kept in self._kept()]
        return sum(sizes) > 0

    def _kept(self) -> list[Any]:
        values = {value for call in ancestors(self._roots) for value in call.reads}
        values.update(arrays_in(self._batch.values) if self._batch else ())
        # A data set that is only selected from would be alive anyway.
        wholes = {value.call.reads[0] for value in values if value.kept is not None and value.call and value.call.reads}
        return [v.kept for v in values if v.kept is not None and (v.is_copy or v not in wholes)]


class Unrecorded(Recording):
    """An empty recording, of a step of which only the model is known."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__([], None, None)
        self._model = model

    @property
    def modules(self) -> list[nn.Module]:
        return [self._model]


def _kept_items(values: Any, inputs: Any, samples: list[int]) -> Any:
    """Return the values, without the items that the inputs' lists of samples no longer have."""
    if isinstance(values, (list, tuple)) and isinstance(inputs, (list, tuple)):
        if len(values) != len(inputs):
            return [values[sample] for sample in samples]
        return [_kept_items(*pair, samples) for pair in zip(values, inputs, strict=True)]
    if isinstance(values, dict):
        return [_kept_items(value, inputs[key], samples) for key, value in values.items()]
    return values


def _empty(reference: "weakref.ref[Recording]", _: object) -> None:
    if recording := reference():
        recording.__dict__ = vars(Recording([], None, None))


def _contents(value: Value) -> Any:
    """Return a starting value's contents. Those of a join are put together from its parts."""
    if value.kept is not None or not value.call:
        return value.kept.detach().requires_grad_() if value.requires_grad else value.kept
    calls = ancestors([value.call], lambda part: part.kept is not None)
    given = {part: part.kept for call in calls for part in call.reads if part.kept is not None}
    return Replay(calls, given).value(value)
