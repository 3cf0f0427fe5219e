"""Runs a step so that it changes nothing, without copying the model.

Memory is copied only when the step is about to write to it, which for most models is a few small buffers.
"""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from surefoot._compat.dispatch import Call, OpDispatchMode, dense_parts, is_dense, tensors_in
from surefoot._compat.graph import TRACING, gradient_set_aside, leaves_of
from surefoot._compat.hooks import hooks_on
from surefoot._compat.module_tables import buffer_table, parameter_table
from surefoot._compat.subclasses import local
from surefoot._patching import own_calls
from surefoot._replay.cuda_graphs import graphs_refused
from surefoot._replay.draws import drawing_from, with_own_generator
from surefoot._replay.iterators import Refusal, iterators_kept
from surefoot._replay.kernel_checks import KernelChecks
from surefoot._replay.objects import objects_kept
from surefoot._replay.recorded_step import RecordedStep
from surefoot._replay.substitutes import Substitutes, on_storage
from surefoot._state.modules import parameters_in


class Sandbox:
    """Collects, on `undo`, what puts back everything that a step changes.

    Parameters are never written to, since another thread may be saving them. Operations get a copy in their place.
    """

    def __init__(self, undo: ExitStack, parameters: list[Tensor], before: Callable[[Call], None]) -> None:
        self._undo, self._before = undo, before
        self._parameters = WeakSet(_storages(parameters))
        self._copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._substitutes, self.checks = Substitutes(), KernelChecks()
        #: The storages that the step made itself, and those that have been saved.
        self._free_to_write: WeakSet[torch.UntypedStorage] = WeakSet()
        self._saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        undo.callback(self._restore)
        self._set_aside: dict[int, Tensor] = {}
        self.uses_rng = False

    def substitute(self, weights: Iterable[tuple[Tensor, Callable[[], Tensor]]]) -> None:
        """Have the step read other values for this rank's part of these parameters."""
        for parameter, compute in weights:
            if not is_dense(part := local(parameter)):
                raise TypeError(f"a {type(parameter).__name__} cannot be given other values")
            self._parameters.add(part.untyped_storage())
            self._substitutes.add(part, compute)

    def backward(self, loss: Tensor, on_gradient: Callable[[Tensor], None] | None = None) -> list[Tensor]:
        """Run the backward pass without touching any `.grad`, and return the leaves that it reached.

        `on_gradient` is called with each leaf as soon as that has its gradient.
        """
        self.set_gradients_aside(leaves := leaves_of(loss))
        with ExitStack() as hooks:
            for leaf in self._set_aside.values() if on_gradient else ():
                if leaf.requires_grad:
                    hooks.enter_context(leaf.register_post_accumulate_grad_hook(on_gradient))
            loss.backward()
        return leaves

    def backward_unseen(self, loss: Tensor, _: object) -> list[Tensor]:
        """Do the same without calling DDP's hooks. Reentrant checkpointing refuses this."""
        self.set_gradients_aside(leaves := leaves_of(loss))
        for leaf, gradient in zip(leaves, torch.autograd.grad(loss, leaves, allow_unused=True), strict=True):
            leaf.grad = gradient
        return leaves

    def set_gradients_aside(self, leaves: Iterable[Tensor]) -> None:
        """Start these leaves without a gradient, and give each its own back at the end."""
        for leaf in leaves:
            if id(leaf) not in self._set_aside and not nn.parameter.is_lazy(leaf) and leaf.is_leaf:
                self._set_aside[id(leaf)] = leaf
                self._undo.enter_context(gradient_set_aside(leaf))

    def handle(self, call: Call) -> Any:
        """Run an operation, after checking its arguments and saving whatever older memory it will change."""
        self._before(call)
        if (generator := call.named.get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        if call.op.is_random:
            self.uses_rng, call = True, with_own_generator(call)
        # The collectives that work in place do not declare it.
        for storage in _storages(call.written() + tensors_in(call.op.is_collective and call.named.get("tensors"))):
            if storage in self._parameters and storage not in self._copies:
                self._copies[storage] = self._substitutes.storage_for(storage).clone()
            elif storage not in self._free_to_write and storage not in self._parameters:
                self._free_to_write.add(storage)
                self._save(storage)
        if (self._copies or self._substitutes) and not call.op.is_view:
            result = self._run_on_copies(call)
        else:
            result = self.checks.checked(call).run()
        if not call.op.is_view and call.op.name != "lift_fresh":  # which may wrap an old NumPy array
            self._free_to_write.update(_storages(tensors_in(result)))
        return result

    def _run_on_copies(self, call: Call) -> Any:
        """An operation that works in place returns its argument, so the caller gets the parameter and not its copy."""
        result = self.checks.checked(twin := call.replace(self._on_copy)).run()
        own = dict(zip(map(id, twin.written()), call.written(), strict=True))
        if own and isinstance(result, tuple):
            return tuple(own.get(id(each), each) for each in result)
        return own.get(id(result), result)

    def _on_copy(self, tensor: Tensor) -> Tensor:
        if not is_dense(tensor):
            return tensor
        own = tensor.untyped_storage()
        storage = self._copies[own] if own in self._copies else self._substitutes.storage_for(own)
        return tensor if storage is own else on_storage(tensor, storage)

    def _save(self, storage: torch.UntypedStorage) -> None:
        # Memory that the step frees again is FSDP's, for gathered parameters. Its copies would add up to the model.
        self._saved[:] = [pair for pair in self._saved if pair[0].nbytes()]
        self._saved.append((storage, storage.clone()))

    def _restore(self) -> None:
        for storage, saved in reversed(self._saved):
            if storage.nbytes():
                if storage.nbytes() != saved.nbytes():
                    storage.resize_(saved.nbytes())
                storage.copy_(saved)


def _storages(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    return [part.untyped_storage() for tensor in tensors for part in dense_parts(tensor)]


def _restore_data(tensor: Tensor, data: Tensor) -> None:
    if not tensor.is_set_to(data):
        tensor.data = data


@contextmanager
def assignments_undone(model: nn.Module, code: Iterable[object] = ()) -> Iterator[None]:
    """Undo what the block does to a model's modules, its tensors' attributes, and what they and their hooks hold."""
    parameters, modules = parameters_in(model), list(model.modules())
    hooks = SimpleNamespace(hooks=[hooks_on(model), *filter(None, map(hooks_on, parameters))])
    methods = [getattr(kind, "forward", None) for kind in set(map(type, modules))]
    with objects_kept([*modules, *parameters, hooks], [*code, *methods]), ExitStack() as undo:
        for tensor in (*parameters_in(model), *model.buffers()):
            if is_dense(tensor):
                undo.callback(_restore_data, tensor, tensor.data)
            if isinstance(tensor, nn.Parameter) and tensor.is_leaf:
                undo.callback(setattr, tensor, "requires_grad", tensor.requires_grad)
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "training"):  # its state is in C++
                for name, value in (("training", module.training), *module.named_buffers(recurse=False)):
                    undo.callback(setattr, module, name, value)
        yield


@contextmanager
def attributes_kept(model: nn.Module, step: RecordedStep) -> Iterator[None]:
    """Undo what the block does to the modules' attributes and to what their hooks hold, but not to their buffers.

    A frozen parameter counts as one.
    """
    everything = nn.ModuleList([model, *(module for module in step.modules if model not in module.modules())])
    modules = [module for module in everything.modules() if not isinstance(module, torch.jit.ScriptModule)]
    slots = [(parameter_table(module), key) for module in modules for key in parameter_table(module)]
    frozen = [(table, key) for table, key in slots if table[key] is not None and not table[key].requires_grad]
    with objects_kept([*everything.modules(), SimpleNamespace(hooks=hooks_on(everything))], step.code):
        try:
            yield
        finally:
            assigned = [(table, key, buffer) for table in map(buffer_table, modules) for key, buffer in table.items()]
            assigned += [(table, key, table.get(key)) for table, key in frozen]
    for table, key, buffer in assigned:
        if getattr(table.get(key), "shape", None) == getattr(buffer, "shape", ()):  # or else it is a rebuilt cache
            table[key] = buffer


class _EagerStance:
    """Makes compiled code run eagerly. torch's stance is global, so the last thread to leave restores it."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


#: Compiled code that once ran under a dispatch mode would stay uncompiled for good.
eager_stance = _EagerStance()


@contextmanager
def gradients_enabled() -> Iterator[None]:
    """Allow a backward pass whatever the caller's grad mode, and keep the guard from taking it for a step."""
    with ExitStack() as undo:
        undo.enter_context(own_calls)
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        # Inside a caller's autocast, cached casts of the weights would outlive their graph and their values.
        torch.clear_autocast_cache()
        undo.callback(torch.clear_autocast_cache)
        yield


@contextmanager
def _signals_postponed() -> Iterator[None]:
    """Call the program's handlers after the block, or what they do, such as asking to stop, would be undone with it."""
    arrived: dict[int, FrameType | None] = {}
    numbers = signal.valid_signals() if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
    handlers = {n: each for n, each in handlers.items() if callable(each) and each is not signal.default_int_handler}
    try:
        with ExitStack() as undo:
            for number in handlers:
                undo.callback(signal.signal, number, signal.signal(number, arrived.__setitem__))
            yield
    finally:
        for number, frame in arrived.items():
            handlers[number](number, frame)


@contextmanager
def sandboxed(
    model: nn.Module, step: RecordedStep, before: Callable[[Call], None], refuse: Refusal | None
) -> Iterator[Sandbox]:
    """Allow a step, and undo it at the end, even if it raises. `before` sees each operation, and may refuse it.

    It undoes every in-place write by a torch operation, to any tensor, and assignments to `.data`. The parameters
    start with no gradient, and compiled code runs eagerly. `refuse` is called in place of using up an iterator.
    """
    TRACING.require()
    everything = nn.ModuleList([model, *step.modules])
    with _signals_postponed(), gradients_enabled(), eager_stance, graphs_refused(), ExitStack() as undo:
        undo.enter_context(iterators_kept(model, step, refuse))
        undo.enter_context(assignments_undone(everything, step.code))
        undo.enter_context(drawing_from(step.rng_state))
        sandbox = Sandbox(undo, parameters_in(everything), before)
        sandbox.set_gradients_aside(parameters_in(everything))
        with OpDispatchMode(sandbox.handle):
            yield sandbox
