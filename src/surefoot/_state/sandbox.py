"""Runs a step so that it changes nothing, without copying the model.

Memory is copied only when the step is about to write to it, which for most models is a few small buffers.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from surefoot._compat.dispatch import Call, OpDispatchMode, dense_parts, is_dense, tensors_in
from surefoot._compat.graph import TRACING, gradient_set_aside, leaves_of
from surefoot._patching import own_calls
from surefoot._state.modules import parameters_in
from surefoot._state.rng import RNGState


class Sandbox:
    """Collects, on `undo`, what puts back everything that a step changes."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        #: The storages that the step made itself, and those that have been saved.
        self._free_to_write: WeakSet[torch.UntypedStorage] = WeakSet()
        self._saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        undo.callback(self._restore)
        self._set_aside: set[int] = set()
        self.uses_rng = False

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass, also for leaves outside the model, without touching any `.grad`."""
        self.set_gradients_aside(leaves_of(loss))
        loss.backward()

    def set_gradients_aside(self, leaves: Iterable[Tensor]) -> None:
        """Start these leaves without a gradient, and give each its own back at the end."""
        for leaf in leaves:
            if id(leaf) not in self._set_aside and not nn.parameter.is_lazy(leaf) and leaf.is_leaf:
                self._set_aside.add(id(leaf))
                self._undo.enter_context(gradient_set_aside(leaf))

    def handle(self, call: Call) -> Any:
        """Run an operation, after saving whatever older memory or generator it will change."""
        self.uses_rng |= call.op.is_random
        if (generator := call.named.get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        for storage in _storages(call.written()):
            if storage not in self._free_to_write:
                self._free_to_write.add(storage)
                self._save(storage)
        result = call.run()
        if not call.op.is_view and call.op.name != "lift_fresh":  # which may wrap an old NumPy array
            self._free_to_write.update(_storages(tensors_in(result)))
        return result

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


def _contents(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))


def _restore_container(container: Any, saved: Any) -> None:
    if _contents(container) != _contents(saved):  # an unchanged one may be read-only
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(saved)


def _restore_data(tensor: Tensor, data: Tensor) -> None:
    if not tensor.is_set_to(data):
        tensor.data = data


@contextmanager
def attributes_kept(*owners: object) -> Iterator[None]:
    """Undo what the block assigns to these objects, or puts in their lists, sets and nested dicts."""
    with ExitStack() as undo:
        seen, pending = set(), [vars(owner) for owner in owners]
        while pending:
            if isinstance(container := pending.pop(), (dict, list, set)) and id(container) not in seen:
                seen.add(id(container))
                saved = dict(container) if isinstance(container, dict) else list(container)
                undo.callback(_restore_container, container, saved)
                pending += saved.values() if isinstance(saved, dict) else ()
        yield


@contextmanager
def assignments_undone(model: nn.Module) -> Iterator[None]:
    """Undo what the block assigns to a model's modules, and to its tensors' attributes, as Opacus does."""
    with attributes_kept(*model.modules(), *parameters_in(model)), ExitStack() as undo:
        for tensor in (*parameters_in(model), *model.buffers()):
            if not nn.parameter.is_lazy(tensor) and is_dense(tensor):
                undo.callback(_restore_data, tensor, tensor.data)
            if isinstance(tensor, nn.Parameter) and tensor.is_leaf:
                undo.callback(setattr, tensor, "requires_grad", tensor.requires_grad)
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "training"):  # its state is in C++
                for name, value in (("training", module.training), *module.named_buffers(recurse=False)):
                    undo.callback(setattr, module, name, value)
        yield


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
    """Allow a backward pass whatever the caller's grad mode, and restore the RNG state afterwards."""
    with ExitStack() as undo:
        undo.enter_context(own_calls)
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        undo.callback(RNGState.capture().restore)
        # Inside a caller's autocast, cached casts of the weights would outlive their graph and their values.
        torch.clear_autocast_cache()
        undo.callback(torch.clear_autocast_cache)
        yield


@contextmanager
def sandboxed(*modules: nn.Module) -> Iterator[Sandbox]:
    """Allow a training step, and undo it at the end, even if it raises. Compiled code runs eagerly meanwhile.

    It undoes every in-place write by a torch operation, to any tensor, and restores the RNG state. For the
    given modules it also undoes assignments, to attributes and to `.data`, and their parameters start with
    no gradient.
    """
    TRACING.require()
    everything = nn.ModuleList(modules)
    with gradients_enabled(), eager_stance, assignments_undone(everything), ExitStack() as undo:
        sandbox = Sandbox(undo)
        sandbox.set_gradients_aside(everything.parameters())
        with OpDispatchMode(sandbox.handle):
            yield sandbox
