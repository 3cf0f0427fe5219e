"""Finds the wrong backward pass: the innermost calls whose gradients are wrong when they are run alone."""

import cProfile
import inspect
import logging
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.autograd import Function

from surefoot._compat.custom_functions import all_functions, applied_function, apply_arguments, forward_code
from surefoot._gradients.replica import Problem, Replica, replicate
from surefoot._gradients.report import Culprit
from surefoot._gradients.search import check_direction
from surefoot._gradients.tensor_checks import check_tensors
from surefoot._tensors.trees import copy_batch

logger = logging.getLogger("surefoot")


@dataclass(eq=False)
class _Call:
    """A call, with copies of its arguments and the gradients that came back to its outputs, by their paths."""

    callee: nn.Module | type[Function]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inner: list["_Call"] = field(default_factory=list)
    upstream: dict[str, torch.Tensor] = field(default_factory=dict)


def find_culprits(replica: Replica, failed: Collection[str]) -> list[Culprit]:
    """Return the code that makes the gradients of the named tensors wrong, in the order that it runs."""
    recorder, search = _CallRecorder(), _CulpritSearch(replica, failed)
    replica.backward(replica.forward(lambda: _profiling(recorder)))
    culprits = list(dict.fromkeys(search.among(recorder.outermost, module=None)))
    if culprits or not search.thorough:
        return culprits
    return [_locate(Culprit(None, None), replica.problem.loss_fn)]


class _CulpritSearch:
    def __init__(self, replica: Replica, failed: Collection[str]) -> None:
        self._replica = replica
        self._names = {module: name for name, module in replica.problem.model.named_modules()}
        self._cleared = {id(target.working) for target in replica.targets if target.name not in failed}
        #: Whether every call that was tried could be checked. If not, no caller is blamed by elimination.
        self.thorough = True

    def among(self, calls: list[_Call], module: str | None) -> Iterator[Culprit]:
        """Yield the culprits in and under calls made by the named module."""
        blamed = set()  # a recurrent cell is called at each time step, and need be caught only once
        for call in calls:
            if call.callee in blamed:
                continue
            wrong = self._is_wrong(call)
            self.thorough &= wrong is not None
            if wrong is False:
                continue
            inner = list(self.among(call.inner, self._names.get(call.callee, module)))
            if inner or wrong:
                blamed.add(call.callee)
                yield from inner or [self._describe(call, module)]

    def _is_wrong(self, call: _Call) -> bool | None:
        """Check a call's inputs and failed parameters; return None if that cannot be done."""
        model = call.callee if isinstance(call.callee, nn.Module) else nn.Module()
        problem = Problem(model, call.arguments, partial(_weighted_outputs, call), self._replica.problem.on_pass)
        self._replica.reset_modules()
        try:
            with replicate(problem, self._replica.upcast) as alone:
                # Inputs come last among the targets, and are the likeliest to be wrong.
                suspects = [t for t in reversed(alone.targets) if id(t.source) not in self._cleared]
                if not suspects:
                    return False
                alone.differentiate()
                if alone.inexact - self._replica.inexact:  # CTC loss, cut off from the log_softmax that makes it right
                    return False
                verdicts = set()
                for check in check_tensors(alone, suspects, partial(check_direction, limit=1), None):
                    if check.verdict == "failed":
                        return True
                    verdicts.add(check.verdict)
                return False if verdicts == {"ok"} else None
        except Exception:  # it needs something that its caller had set up; the verdict stands without it
            logger.debug("Could not run %r alone.", type(call.callee), exc_info=True)
            return None

    def _describe(self, call: _Call, module: str | None) -> Culprit:
        if isinstance(call.callee, nn.Module):
            culprit = Culprit(self._names.get(call.callee, module), type(call.callee).__name__)
            return _locate(culprit, type(call.callee).forward)
        return _locate(Culprit(module, call.callee.__name__, is_function=True), call.callee.backward)


def _weighted_outputs(call: _Call, _: nn.Module, arguments: Any) -> torch.Tensor:
    """Return a loss that sends the call the gradients it really got, or random ones if it got none to use."""
    # Clones, since a leaf cannot be edited in place.
    args, kwargs = copy_batch(arguments, lambda _, tensor: tensor.clone())
    run = call.callee if isinstance(call.callee, nn.Module) else call.callee.apply
    outputs = _outputs_of(run(*args, **kwargs))
    upstream = {path: g for path, g in call.upstream.items() if path in outputs and g.isfinite().all()}
    if not any(gradient.any() for gradient in upstream.values()):
        upstream = {path: torch.randn_like(output) for path, output in outputs.items()}
    # Masked logits are infinite, and have no part in the loss.
    terms = [outputs[path].where(outputs[path].isfinite(), 0) * g.conj() for path, g in upstream.items()]
    return sum((term.real.sum() for term in terms), torch.zeros(()))


def _locate(culprit: Culprit, function: Any) -> Culprit:
    with suppress(AttributeError):  # not every callable is written in Python
        code = inspect.unwrap(function).__code__
        return replace(culprit, filename=code.co_filename, lineno=code.co_firstlineno)
    return culprit


def _outputs_of(result: Any) -> dict[str, torch.Tensor]:
    """Return the tensors in a call's result that could carry a gradient, by their paths."""
    tensors: dict[str, torch.Tensor] = {}
    copy_batch(result, tensors.setdefault)
    return {path: tensor for path, tensor in tensors.items() if _is_continuous(tensor)}


def _is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _CallRecorder:
    """A profiler that records the calls of modules and custom autograd functions, so that each can be run alone.

    Autograd functions have no forward hooks, and patching `apply` would miss `gelu = Gelu.apply`.
    """

    def __init__(self) -> None:
        self.outermost: list[_Call] = []
        self._open: list[tuple[FrameType, _Call]] = []
        self._call_code = inspect.unwrap(nn.Module.__call__).__code__
        self._functions = {forward_code(function): function for function in all_functions()}
        self._applied_with_graph = True
        #: The last Function's call and result, whose tensors get their graph only as `apply` returns.
        self._returned: tuple[_Call, Any] | None = None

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
        call = _Call(callee, copy_batch(arguments, lambda _, tensor: _copy_argument(tensor, has_graph)))
        (self._open[-1][1].inner if self._open else self.outermost).append(call)
        self._open.append((frame, call))


def _keep_upstream(call: _Call, result: Any) -> None:
    for path, tensor in _outputs_of(result).items():
        if tensor.grad_fn is not None:
            tensor.register_hook(partial(_keep, call, path))


def _keep(call: _Call, path: str, gradient: torch.Tensor | None) -> None:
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
