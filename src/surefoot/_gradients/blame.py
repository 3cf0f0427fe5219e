"""Finds the wrong backward pass: the innermost calls whose gradients are wrong when they are run alone."""

import inspect
import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from surefoot._gradients.call_tree import CallNode, outputs_of, record_calls
from surefoot._gradients.replica import Problem, Replica, replicate
from surefoot._gradients.report import Culprit
from surefoot._gradients.search import check_direction
from surefoot._gradients.tensor_checks import check_tensors
from surefoot._tensors.trees import copy_batch

logger = logging.getLogger("surefoot")


def find_culprits(replica: Replica, failed: Collection[str]) -> list[Culprit]:
    """Return the code that makes the gradients of the named tensors wrong, in the order that it runs."""
    search = _CulpritSearch(replica, failed)
    culprits = list(dict.fromkeys(search.among(record_calls(replica), module=None)))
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

    def among(self, calls: list[CallNode], module: str | None) -> Iterator[Culprit]:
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

    def _is_wrong(self, call: CallNode) -> bool | None:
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

    def _describe(self, call: CallNode, module: str | None) -> Culprit:
        if isinstance(call.callee, nn.Module):
            culprit = Culprit(self._names.get(call.callee, module), type(call.callee).__name__)
            return _locate(culprit, type(call.callee).forward)
        return _locate(Culprit(module, call.callee.__name__, is_function=True), call.callee.backward)


def _weighted_outputs(call: CallNode, _: nn.Module, arguments: Any) -> torch.Tensor:
    """Return a loss that sends the call the gradients it really got, or random ones if it got none to use."""
    # Clones, since a leaf cannot be edited in place.
    args, kwargs = copy_batch(arguments, lambda _, tensor: tensor.clone())
    run = call.callee if isinstance(call.callee, nn.Module) else call.callee.apply
    outputs = outputs_of(run(*args, **kwargs))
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
