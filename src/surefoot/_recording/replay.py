"""Runs recorded calls again, each in the state in which it first ran."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from surefoot._compat import graph
from surefoot._compat.compiler import uncompiled
from surefoot._recording.arguments import arrays_in, replace_arrays, results_in
from surefoot._recording.calls import Call, Value, device_types
from surefoot._recording.frames import call_from, method_owners
from surefoot._recording.sizes import Resize
from surefoot._replay.draws import start_from


class Replay:
    """One run of `calls` from the `given` values, which it leaves as they are. `model` names the methods' owners."""

    def __init__(
        self,
        calls: list[Call],
        given: dict[Value, Any],
        model: nn.Module | None = None,
        *,
        redraws: bool = False,
        absent: Iterable[Value] = (),
    ) -> None:
        #: The values of samples that are left out of their lists, and what was computed from those alone.
        self._absent = set(absent)
        #: The loop's tensors for the terms of its loss, each with its value here.
        self.terms: list[tuple[Tensor, Tensor]] = []
        #: Whether random numbers come from the RNG state as it is, and not as each call first found it.
        self._redraws = redraws
        self._calls, self._values = calls, dict(given)
        self._owners = method_owners(model) if isinstance(model, nn.Module) else {}
        self._uncopied = {value for call in calls for value in _written(call) if value in given}
        self._wanted: dict[Call | None, set[Value]] = defaultdict(set)
        sizes = (pair for value, now in given.items() for pair in zip(value.shape, _shape(now), strict=False))
        self._resize = next((Resize(old, new) for old, new in sizes if old != new), None)

    def value(self, value: Value) -> Any:
        """Run the calls, and return what stands for one of their results."""
        self._wanted[value.call].add(value)
        self._run()
        if value in self._absent:
            raise ValueError("the step cannot do without these samples")
        return self._lookup(value)

    def last_values(self) -> list[Tensor]:
        """Run the calls, and return the floating-point tensors from which no other was computed."""
        last: dict[int, Tensor] = {}
        for call, results in self._run():
            if floats := [t for t in results if isinstance(t, Tensor) and t.is_floating_point()]:
                for value in call.reads:
                    last.pop(id(self._lookup(value)), None)
                last |= {id(tensor): tensor for tensor in floats}
        return list(last.values())

    def _run(self) -> list[tuple[Call, list[Any]]]:
        for value in (value for call in self._calls for value in call.reads if value not in self._values):
            self._wanted[value.call].add(value)
        ran = []
        for (grad_enabled, autocast), calls in groupby(self._calls, lambda call: (call.grad_enabled, call.autocast)):
            with ExitStack() as state:
                state.enter_context(torch.set_grad_enabled(grad_enabled))
                for name in device_types():
                    dtype = autocast.get(name)
                    if dtype or torch.is_autocast_enabled(name):
                        state.enter_context(torch.autocast(name, dtype, enabled=dtype is not None))
                ran += [(call, call_from(call.stack, partial(self._make, call), self._owners)) for call in calls]
        return ran

    def _lookup(self, value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        if isinstance(value.dtype, torch.dtype) and not isinstance(self._values[value], Tensor):
            self._values[value] = torch.from_numpy(self._values[value])
        if value in self._uncopied:
            self._uncopied.remove(value)
            self._values[value] = self._values[value].clone()
        return self._values[value]

    def _make(self, call: Call) -> list[Any]:
        args, kwargs = call.args, call.kwargs
        if not self._absent.isdisjoint(call.reads):
            args, kwargs = tuple(map(self._present, args)), {key: self._present(arg) for key, arg in kwargs.items()}
            if self._lacks((args, kwargs)):
                self._absent |= self._wanted[call]
                return []
        args, kwargs = replace_arrays((args, kwargs), self._lookup)
        if self._resize and not call.modules:
            args = self._resize.arguments(call, args)
        if call.rng_state and not self._redraws:
            start_from(call.rng_state)
        if call.generator_state is not None:
            kwargs["generator"] = torch.Generator(kwargs["generator"].device).set_state(call.generator_state)
        wanted = self._wanted[call]
        inner = _InnerResults()
        with inner if any(value.node for value in wanted) else nullcontext():
            if isinstance(call.function, nn.Module):
                results = results_in(_call_module(call.function, bool(call.training), args, kwargs))
            else:
                results = results_in(call.function(*args, **kwargs))
        for value in wanted:
            self._values[value] = inner.find(value, results) if value.node else results[value.index]
        self.terms += [
            (term, results[i].detach()) for term, i, _ in call.scalars if _are_alike(term, results[i : i + 1])
        ]
        return results

    def _lacks(self, argument: Any) -> bool:
        return any(isinstance(value, Value) and value in self._absent for value in arrays_in(argument))

    def _present(self, argument: Any) -> Any:
        """Return a list without its absent items, unless all are."""
        items = [item for item in argument if not self._lacks(item)] if type(argument) in (list, tuple) else ()
        return type(argument)(items) if items else argument


def _are_alike(term: Tensor, results: list[Any]) -> bool:
    return any(isinstance(result, Tensor) and _shape(result) == term.shape for result in results)


def _shape(array: Any) -> tuple[int, ...]:
    return () if getattr(array, "is_nested", False) else array.shape


class _InnerResults(TorchFunctionMode):
    """Collects the tensors that a call computes, to find one that it hands out through a hook or an attribute."""

    def __init__(self) -> None:
        self._first_node = graph.nodes_made()
        self._tensors: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, (tuple, list)) else [result]
        self._tensors += [output for output in outputs if isinstance(output, Tensor)]
        return result

    def find(self, value: Value, results: list[Any]) -> Tensor:
        """Return the tensor whose graph node has the value's name and is nearest to its place."""
        output, place = value.node or (None, 0)
        made = [tensor for tensor in (*self._tensors, *results) if getattr(tensor, "grad_fn", None)]
        alike = [tensor for tensor in made if (graph.node_name(tensor.grad_fn), tensor.output_nr) == output]
        if alike:  # autocast's cache of cast weights may have shifted the places
            return min(alike, key=lambda tensor: abs(graph.node_number(tensor.grad_fn) - self._first_node - place))
        # Compiled code had other nodes.
        if (
            len(alike := [t for t in results if getattr(t, "requires_grad", False) and t.dim() == len(value.shape)])
            != 1
        ):
            raise RuntimeError("The replay cannot find a tensor that compiled code computed.")
        return alike[0]


def _written(call: Call) -> Iterator[Value]:
    """Yield what a call writes to, and what that may be a view of."""
    for value in call.writes:
        yield value
        while value.call and value.call.reads and not value.call.uses_model:
            value = value.call.reads[0]
            if isinstance(value.dtype, torch.dtype):
                yield value


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside DDP, which would wait for the other ranks, and inside `torch.compile`."""
    inner = module.module if isinstance(module, DistributedDataParallel) else uncompiled(module)
    return module if inner is module else unwrapped(inner)


def _call_module(module: nn.Module, training: bool, args: Any, kwargs: Any) -> Any:
    wrapper = uncompiled(module)
    if isinstance(wrapper, DistributedDataParallel) and wrapper.device_ids:  # it moves the arguments
        args, kwargs = replace_arrays((args, kwargs), lambda t: t.to(wrapper.device) if isinstance(t, Tensor) else t)
    with _in_mode(module, training):
        return unwrapped(module)(*args, **kwargs)


@contextmanager
def _in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    switched = [] if module.training == training else [each for each in module.modules() if each.training != training]
    for each in switched:
        each.training = training
    try:
        yield
    finally:
        for each in switched:
            each.training = not training
