"""Records the calls of modules and custom autograd functions in one pass, so that each can be run alone."""

import cProfile
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.autograd import Function

from surefoot._gradients.copies import copy_batch
from surefoot._gradients.replica import Replica
from surefoot._tensors.graph import APPLY_CODE

_CALL_CODE = nn.Module.__call__.__code__


@dataclass(eq=False)
class Call:
    """A call, with copies of its arguments and the gradients that came back to its outputs, by their paths."""

    callee: nn.Module | type[Function]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inner: list["Call"] = field(default_factory=list)
    upstream: dict[str, torch.Tensor] = field(default_factory=dict)


def record_calls(replica: Replica) -> list[Call]:
    """Run a forward and a backward pass, and return the outermost calls."""
    recorder = _Recorder()
    replica.backward(replica.forward(lambda: _profiling(recorder)))
    return recorder.outermost


def outputs_of(result: Any) -> dict[str, torch.Tensor]:
    """Return the tensors in a call's result that could carry a gradient, by their paths."""
    tensors: dict[str, torch.Tensor] = {}
    copy_batch(result, tensors.setdefault)
    return {path: tensor for path, tensor in tensors.items() if _is_continuous(tensor)}


def _is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Recorder:
    # Autograd functions have no forward hooks, and patching `apply` would miss `gelu = Gelu.apply`.

    def __init__(self) -> None:
        self.outermost: list[Call] = []
        self._open: list[tuple[FrameType, Call]] = []

    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call" and (frame.f_code is _CALL_CODE or frame.f_code is APPLY_CODE):
            with suppress(RuntimeError):  # arguments that cannot be copied, as under vmap: the caller answers
                self._enter(frame)
        elif event == "return" and self._open and self._open[-1][0] is frame:
            self._leave(self._open.pop()[1], result)

    def _enter(self, frame: FrameType) -> None:
        local = frame.f_locals
        callee = local[frame.f_code.co_varnames[0]]
        if isinstance(callee, type) and callee.__module__.startswith(("torch.utils.", "torch.nn.")):
            return  # checkpointing and module hooks, which only carry the user's code
        call = Call(callee, copy_batch((local["args"], local["kwargs"]), _copy_argument))
        (self._open[-1][1].inner if self._open else self.outermost).append(call)
        self._open.append((frame, call))

    def _leave(self, call: Call, result: Any) -> None:
        for path, tensor in outputs_of(result).items():
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda gradient, path=path: _keep(call, path, gradient))


def _keep(call: Call, path: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        call.upstream[path] = gradient.detach().clone()


def _copy_argument(_: str, tensor: torch.Tensor) -> torch.Tensor:
    # A reentrant checkpoint's forward pass runs without a graph, so there any input may need a gradient.
    needs_gradient = tensor.requires_grad or (not torch.is_grad_enabled() and _is_continuous(tensor))
    return tensor.detach().clone().requires_grad_(needs_gradient)


@contextmanager
def _profiling(recorder: _Recorder) -> Iterator[None]:
    previous = sys.getprofile()
    try:
        sys.setprofile(recorder)
        yield
    finally:
        if isinstance(previous, cProfile.Profile):  # it is not a function, and installs itself
            previous.enable()
        else:
            sys.setprofile(previous)
