"""Runs a step so that it leaves no mark, without copying the model.

Memory is copied only when the step is about to write to it, which for most models is a few small buffers.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from surefoot._tensors.dispatch import Call, Interceptor, dense_parts, tensors_in
from surefoot._tensors.graph import gradient_set_aside, leaves_of
from surefoot._tensors.randomness import RandomState


class Sandbox:
    """Collects, on `undo`, what puts back everything that a step changes."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        #: The storages that the step made itself, and those that have been saved.
        self._free_to_write: WeakSet[torch.UntypedStorage] = WeakSet()
        self._set_aside: set[int] = set()
        self.draws_noise = False

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass, also for leaves outside the model, without touching any `.grad`."""
        self.set_gradients_aside(leaves_of(loss))
        loss.backward()

    def set_gradients_aside(self, leaves: list[Tensor]) -> None:
        """Start these leaves without a gradient, and give each its own back at the end."""
        for leaf in leaves:
            if id(leaf) not in self._set_aside:
                self._set_aside.add(id(leaf))
                self._undo.enter_context(gradient_set_aside(leaf))

    def handle(self, call: Call) -> Any:
        """Run an operation, after saving whatever older memory or generator it will change."""
        self.draws_noise |= call.op.is_random
        if (generator := call.named.get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        for storage in _storages(call.written()):
            if storage not in self._free_to_write:
                self._free_to_write.add(storage)
                self._undo.callback(_restore_storage, storage, storage.clone())
        result = call.run()
        if not call.op.is_view and call.op.name != "lift_fresh":  # which may wrap an old NumPy array
            self._free_to_write.update(_storages(tensors_in(result)))
        return result


def _storages(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    return [part.untyped_storage() for tensor in tensors for part in dense_parts(tensor)]


def _restore_storage(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)


def _contents(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))


def _restore_container(container: Any, saved: Any) -> None:
    if _contents(container) != _contents(saved):  # an unchanged one may be read-only
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(saved)


def _restore_data(tensor: Tensor, data: Tensor) -> None:
    if not tensor.is_set_to(data):
        tensor.data = data


def _protect_model(model: nn.Module, undo: ExitStack) -> None:
    """Arrange to undo assignments: to attributes, to the registries of buffers and hooks, and to `.data`."""
    for module in model.modules():
        for container in (vars(module), *vars(module).values()):
            if isinstance(container, (dict, list, set)):
                saved = dict(container) if isinstance(container, dict) else list(container)
                undo.callback(_restore_container, container, saved)
    for tensor in (*model.parameters(), *model.buffers()):
        if any(part is tensor for part in dense_parts(tensor)):
            undo.callback(_restore_data, tensor, tensor.data)


@contextmanager
def sandboxed(model: nn.Module) -> Iterator[Sandbox]:
    """Allow a training step whatever the caller's grad mode, and undo it at the end, even if it raises."""
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        undo.callback(RandomState.capture().restore)
        # Inside a caller's autocast, casts of the weights would outlive the graph that they are part of.
        torch.clear_autocast_cache()
        undo.callback(torch.clear_autocast_cache)
        _protect_model(model, undo)
        sandbox = Sandbox(undo)
        sandbox.set_gradients_aside([p for p in model.parameters() if p.is_leaf])
        with Interceptor(sandbox.handle):
            yield sandbox
