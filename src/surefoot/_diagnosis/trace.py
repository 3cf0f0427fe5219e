"""One traced pass over code that we do not control."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot._diagnosis.axes import SampleAxes
from surefoot._diagnosis.findings import Finding, describe
from surefoot._diagnosis.inference import SEQUENCE_LAYERS, Guess, infer_layout
from surefoot._diagnosis.origins import Kind, Trail
from surefoot._diagnosis.rejections import rejected_tensors
from surefoot._diagnosis.sites import starts_backward
from surefoot._diagnosis.tracker import Tracker
from surefoot._diagnosis.update import try_update
from surefoot._records import Diagnosis
from surefoot._records.diagnosis import Phase
from surefoot._tensors.dispatch import Call, Interceptor, unobserved
from surefoot._tensors.graph import accumulating_leaf
from surefoot._tensors.scan import is_finite
from surefoot._tensors.summaries import summarize

logger = logging.getLogger("surefoot")


class Trace:
    """Follows bad values through whatever runs between `start` and `stop`, until one of them does harm.

    It changes no result, issues no collective and never raises into the traced code: after a failure of its
    own it logs, and only lets operations through. Compiled code runs eagerly meanwhile. Every operation syncs
    its device.
    """

    def __init__(self, model: nn.Module, batch: Any, *, guess: Guess | None = None) -> None:
        self._model, self._batch, self._guess = model, batch, guess
        self._tracker = Tracker(model, SampleAxes(0))  # until `start` has read the batch
        self._undo: ExitStack | None = None
        self._finite_buffers: set[str] = set()
        self._has_loss = self._failed = self._settled = self._divides_all = False
        self.finding: Finding | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Begin tracing, on this thread. A trace runs once: a second call does nothing."""
        if self._undo is not None:
            return
        self._undo = undo = ExitStack()
        with self._contained():
            with unobserved(), torch.no_grad():
                self._take_stock()
            # Compiled code that once ran under a dispatch mode would stay uncompiled for good.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            # Nodes are numbered by thread, so the backward pass must stay on this one to be matched.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            for module in self._model.modules():
                if isinstance(module, SEQUENCE_LAYERS):
                    undo.enter_context(module.register_forward_pre_hook(self._check_sequence))
            undo.enter_context(Interceptor(self._handle))
            undo.callback(self._check_state)

    def settle(self) -> None:
        """Stop looking, so that `explain` can be called. Unlike `stop`, this is safe inside compiled code."""
        with self._contained():
            self._check_state()
        self._settled = True

    def stop(self) -> None:
        """End tracing, and leave nothing of it behind."""
        if self._undo is not None:
            with self._contained():
                self._undo.close()

    def observe(self, name: str, value: Any) -> None:
        """Check the loss, named "loss", or a metric."""
        self._has_loss |= name == "loss"
        if self._is_looking:
            with self._contained(), unobserved(), torch.no_grad():
                self._check_result("the loss" if name == "loss" else f"the metric {name}", value)

    def observe_error(self, error: Exception) -> None:
        """Take an error for the harm, if it was raised over a bad value."""
        with self._contained(), unobserved(), torch.no_grad():
            for what, tensor in rejected_tensors(error):
                if (trail := self._tracker.blame(tensor)) and trail.origin.kind is not Kind.DELIBERATE:
                    self._report("forward", what, tensor, trail)

    def explain(self, optimizers: Iterable[Optimizer] = ()) -> Diagnosis | None:
        """Return what the pass showed; None if it was healthy, or harmed only by another rank's values.

        If nothing was harmed, the optimizers' update is tried on copies, with the gradients now in place.
        """
        with self._contained():
            if self.finding:
                size = None if self.is_refuted else self._tracker.axes.size
                return describe(self.finding, size, divides_all=self._divides_all)
            if not self._failed:
                return try_update(self._model, list(optimizers))
        return None

    @property
    def is_refuted(self) -> bool:
        """Whether the pass treated the supposed samples as something else: steps in time, or fields."""
        return self._tracker.axes.is_refuted

    @property
    def _is_looking(self) -> bool:
        return self.finding is None and not (self._failed or self._settled)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._failed = True
            logger.warning("Tracing failed, so this step may go unexplained.", exc_info=True)

    def _take_stock(self) -> None:
        layout, rival, is_close = self._guess or infer_layout(self._model, self._batch)
        axes = SampleAxes(layout.size, rival.size if rival and is_close else None)
        self._tracker = Tracker(self._model, axes)
        self._divides_all = layout.divides_all(self._batch)
        self._tracker.given.note_model(self._model)
        self._tracker.given.note_batch(layout.places(self._batch))
        self._finite_buffers = {name for name, buffer in self._model.named_buffers() if is_finite(buffer)}

    def _handle(self, call: Call) -> Any:
        copies = {}
        if self._is_looking:
            with self._contained():
                if call.op.name == "ones_like" and starts_backward():
                    self._check_root(call.named["self"])
                copies = self._tracker.before(call)
        result = call.run()
        if self._is_looking:
            with self._contained():
                self._tracker.after(call, copies, result)
                if isinstance(leaf := accumulating_leaf(), nn.Parameter) and "empty" not in call.op.name:
                    for gradient in call.outputs(result):
                        self._check_gradient(leaf, gradient)
        return result

    def _check_sequence(self, module: Any, args: tuple[Any, ...]) -> None:
        with self._contained():
            if args and isinstance(args[0], Tensor) and args[0].dim() == 3:
                self._tracker.axes.check_sequence(args[0], module.batch_first)

    def _check_root(self, root: Tensor) -> None:
        """Take the root of a backward pass for the loss, unless it may be an observed loss, scaled."""
        if not self._has_loss:
            self._check_result("the loss", root)
        self._has_loss = False

    def _check_result(self, what: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._report("forward", what, value, self._tracker.blame(value))
        elif not math.isfinite(value):
            self._report("forward", what, torch.tensor(value), self._tracker.blame_number())
        self._check_buffers()

    def _check_buffers(self) -> None:
        for name, buffer in self._model.named_buffers():
            if name in self._finite_buffers:
                self._report("forward", f"the buffer {name}", buffer, self._tracker.blame(buffer), name)

    def _check_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        if trail := self._tracker.blame(gradient):
            self._check_buffers()
            name = next((name for name, p in self._model.named_parameters() if p is parameter), None)
            self._report("backward", f"the gradient of {name or 'a parameter'}", gradient, trail, name)

    def _check_state(self) -> None:
        """Look for harm that no operation was seen to deliver, while the stains are still current."""
        if not self._is_looking:
            return
        with unobserved(), torch.no_grad():
            self._check_buffers()
            for name, parameter in self._model.named_parameters():
                if name not in self._tracker.given.masking_parameters:
                    self._report("forward", f"the parameter {name}", parameter, self._tracker.blame(parameter), name)
            for parameter in self._model.parameters():
                if parameter.grad is not None:
                    self._check_gradient(parameter, parameter.grad)

    def _report(self, phase: Phase, what: str, harmed: Tensor, trail: Trail | None, name: str | None = None) -> None:
        if trail and trail.origin.kind is not Kind.REMOTE and self.finding is None:
            self.finding = Finding(phase, summarize(what, harmed), name, trail)
