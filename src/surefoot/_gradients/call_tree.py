"""Records the calls of modules and custom autograd functions in one pass, so that each can be run alone."""

import cProfile
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.autograd import Function

from surefoot._compat.custom_functions import all_functions, applied_function, apply_arguments, forward_code
from surefoot._gradients.replica import Replica
from surefoot._tensors.trees import copy_batch


@dataclass(eq=False)
class CallNode:
    """A call, with copies of its arguments and the gradients that came back to its outputs, by their paths."""

    callee: nn.Module | type[Function]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inner: list["CallNode"] = field(default_factory=list)
    upstream: dict[str, torch.Tensor] = field(default_factory=dict)


def record_calls(replica: Replica) -> list[CallNode]:
    """Run a forward and a backward pass, and return the outermost calls."""
    recorder = _CallRecorder()
    replica.backward(replica.forward(lambda: _profiling(recorder)))
    return recorder.outermost


def outputs_of(result: Any) -> dict[str, torch.Tensor]:
    """Return the tensors in a call's result that could carry a gradient, by their paths."""
    tensors: dict[str, torch.Tensor] = {}
    copy_batch(result, tensors.setdefault)
    return {path: tensor for path, tensor in tensors.items() if _is_continuous(tensor)}


def _is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _CallRecorder:
    # Autograd functions have no forward hooks, and patching `apply` would miss `gelu = Gelu.apply`.

    def __init__(self) -> None:
        self.outermost: list[CallNode] = []
        self._open: list[tuple[FrameType, CallNode]] = []
        self._call_code = inspect.unwrap(nn.Module.__call__).__code__
        self._functions = {forward_code(function): function for function in all_functions()}
        self._applied_with_graph = True
        #: The last Function's call and result, whose tensors get their graph only as `apply` returns.
        self._returned: tuple[CallNode, Any] | None = None

    def __call__(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "call":
            with suppress(RuntimeError):  # arguments that cannot be copied, as under vmap: the caller answers
                self._enter(frame)
        elif event == "return" and self._open and self._open[-1][0] is frame:
            call = self._open.pop()[1]
            if isinstance(call.callee, nn.Module):
                _keep_upstream(call, value)
            else:
                self._returned = call, value
        elif event == "c_call" and (function := applied_function(value)):
            self._functions[forward_code(function)] = function  # it may be new, or share its code with others
            self._applied_with_graph = torch.is_grad_enabled()
        elif event == "c_return" and self._returned and applied_function(value):
            _keep_upstream(*self._returned)
            self._returned = None

    def _enter(self, frame: FrameType) -> None:
        if frame.f_code is self._call_code:
            local = frame.f_locals
            callee, arguments = local["self"], (local["args"], local["kwargs"])
            has_graph = torch.is_grad_enabled()
        elif frame.f_code in self._functions and not torch.is_grad_enabled():
            callee, arguments = self._functions[frame.f_code], (apply_arguments(frame), {})
            has_graph = self._applied_with_graph
            if callee.__module__.startswith(("torch.utils.", "torch.nn.")):
                return  # checkpointing and module hooks, which only carry the user's code
        else:
            return
        call = CallNode(callee, copy_batch(arguments, lambda _, tensor: _copy_argument(tensor, has_graph)))
        (self._open[-1][1].inner if self._open else self.outermost).append(call)
        self._open.append((frame, call))


def _keep_upstream(call: CallNode, result: Any) -> None:
    for path, tensor in outputs_of(result).items():
        if tensor.grad_fn is not None:
            tensor.register_hook(partial(_keep, call, path))


def _keep(call: CallNode, path: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        call.upstream[path] = gradient.detach().clone()


def _copy_argument(tensor: torch.Tensor, has_graph: bool) -> torch.Tensor:
    # A reentrant checkpoint's forward pass runs without a graph, so there any input may need a gradient.
    needs_gradient = tensor.requires_grad or (not has_graph and _is_continuous(tensor))
    return tensor.detach().clone().requires_grad_(needs_gradient)


@contextmanager
def _profiling(recorder: _CallRecorder) -> Iterator[None]:
    previous = sys.getprofile()
    try:
        sys.setprofile(recorder)
        yield
    finally:
        if isinstance(previous, cProfile.Profile):  # it is not a function, and installs itself
            previous.enable()
        else:
            sys.setprofile(previous)
