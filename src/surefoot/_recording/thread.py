"""Decides, for one thread, which calls are recorded, and keeps the function mode off for all others."""

import logging
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surefoot._compat import graph, interception
from surefoot._failures import failures
from surefoot._recording.calls import Call, Kind, classify
from surefoot._recording.recording import COMPILED, Recording
from surefoot._recording.tape import Operands, Tape

logger = logging.getLogger("surefoot")

# Without a backward pass, more calls than these are an evaluation, a rollout or the code after training.
_MAX_CALLS, _MAX_MODULE_CALLS_WITHOUT_GRAD = 10_000, 16


class Listener(Protocol):
    """What the recorder reports. It is paused meanwhile."""

    def module_called(self, module: nn.Module) -> None:
        """An outermost module is about to be called, outside any backward pass, trace or compiled function."""

    def module_evaluated(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Such a call, made with grad disabled, has returned."""

    def invalid_argument(self, error: Exception, recording: Recording) -> bool:
        """A function rejected a value. Return True to go on with stand-in values, as the step will be skipped."""

    def raised(self, error: BaseException, recording: Recording | None) -> None:
        """An exception is leaving a recorded call or an outermost module."""


@dataclass(slots=True)
class Outermost:
    """A call from the loop's own code that has yet to return."""

    function: Any
    kind: Kind
    args: Any
    kwargs: Any
    record: tuple[Call, Operands] | None = None
    is_compiled: bool = False


class RecordingThread(TorchFunctionMode):
    """The recorder's state on one thread. It is on torch's stack of modes only while the loop's own code runs."""

    def __init__(self, listeners: Callable[[], Iterable[Listener]]) -> None:
        self._listeners = listeners
        self.pauses = 0
        self.outermost: Outermost | None = None
        #: Whether a module is running, so that the modules that it calls are not reported.
        self.is_in_module = False
        #: The frame of the running compiled function's wrapper.
        self.compiled_frame: FrameType | None = None
        self.is_mode_on = self._is_handling = False
        self.tape = Tape()
        self.deactivate()

    def deactivate(self) -> None:
        """Stop recording, and forget all that was recorded and learned."""
        self.is_active = False
        self.tape.clear()
        self.tape = Tape()
        #: By device, a number that is NaN if a kernel was spared an invalid argument.
        self.flags: dict[torch.device, Tensor] = {}
        #: Whether the loop is taken to be doing something other than computing a loss.
        self._is_idle = False
        self._calls_without_grad = self._overflows = self._backward_passes = 0
        self._recent_backward_passes: deque[int] = deque(maxlen=4)

    def update_mode(self) -> None:
        """Put the mode on the stack or take it off, as the state requires."""
        on = self.is_active and not (self.pauses or self.outermost or self._is_idle)
        # While torch runs a mode's handler it holds the mode off the stack, and it always puts it back.
        if on != self.is_mode_on and not self._is_handling:
            interception.set_mode(self, on=on)
            self.is_mode_on = on

    def __enter__(self) -> None:
        """Pause."""
        self.pauses += 1
        self.update_mode()

    def __exit__(self, *_: object) -> None:
        self.pauses = max(self.pauses - 1, 0)
        self.update_mode()

    def is_watching(self) -> bool:
        """Return whether calls on this thread are the user's, and are made on real tensors."""
        if self._is_handling and not self.outermost:  # inside a call that the mode has passed on unrecorded
            return False
        return self.is_active and not (self.pauses or interception.in_backward() or interception.is_transforming())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or self._is_handling:
            return func(*args, **kwargs)
        kind, is_random = classify(func)
        is_passed_on = kind is Kind.IGNORED or self._is_idle or self.outermost or not self.is_watching()
        self._is_handling = True
        try:
            if is_passed_on:
                return func(*args, **kwargs)
            frame = sys._getframe(1)
            if interception.in_custom_forward():
                self._safely(self._note_custom_function, frame)
                return func(*args, **kwargs)
            site = id(frame.f_code), frame.f_lasti
            if not self.tape.is_unneeded(site):
                return self.run(func, Outermost(func, kind, args, kwargs), is_random, site)
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and result.requires_grad and torch.is_grad_enabled():
                self.tape.need_site(site)
            return result
        finally:
            self._is_handling = False

    def _note_custom_function(self, frame: FrameType) -> None:
        """Record, from inside, a Function whose `apply` was bound to a name before it could be replaced."""
        nodes = range(graph.nodes_made() - 1, graph.nodes_made())
        if (self.tape.calls and self.tape.calls[-1].nodes == nodes) or not (
            found := interception.custom_function_call(frame)
        ):
            return
        if record := self.tape.begin(found[0], Kind.OPAQUE, True, found[1], {}):
            record[0].nodes, record[0].grad_enabled = nodes, True

    def run(self, run: Callable[..., Any], call: Outermost, is_random: bool = True, site: object = None) -> Any:
        """Return `run(*call.args, **call.kwargs)`, and record it."""
        try:
            self.begin(call, is_random, site)
            try:
                result = run(*call.args, **call.kwargs)
            except BaseException as error:
                self.report(error)
                raise
            self.end(call, result)
            return result
        finally:
            self.outermost = None
            self.update_mode()

    def run_module(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run and report a module that no other module has called."""
        try:
            self.is_in_module = True
            self.tell(lambda listener: listener.module_called(module))
            if outer := self.outermost:  # such as a checkpointed function
                if outer.record:
                    outer.record[0].add_module(module)
                return run(*args, **kwargs)
            self._count_module_call()
            result = self.run(run, Outermost(module, Kind.OPAQUE, args, kwargs))
            if not torch.is_grad_enabled():
                self.tell(lambda listener: listener.module_evaluated(module, args, kwargs, result))
            return result
        finally:
            self.is_in_module = False

    def begin(self, call: Outermost, is_random: bool = True, site: object = None) -> None:
        """Turn the mode off for a call, and note it."""
        self.outermost = call
        self.update_mode()
        if len(self.tape.calls) > _MAX_CALLS:
            self._overflows += 1
            self._is_idle = self._overflows > 1
            self._safely(self.tape.end_pass)
        if not (self._is_idle or self.pauses or torch.is_inference_mode_enabled()):
            call.record = self._safely(self.tape.begin, call.function, call.kind, is_random, call.args, call.kwargs)
            if call.record:
                call.record[0].site = site

    def end(self, call: Outermost, result: Any) -> None:
        """Note a call's result."""
        if call.record:
            self._safely(self.tape.end, *call.record, result)

    def enter_compiled(self, frame: FrameType) -> None:
        """Note that a compiled function's wrapper is turning dynamo on."""
        if (found := interception.compiled_call(frame)) is None:
            return
        if self.outermost is None and not self._is_handling:
            function, args, kwargs = found
            self.begin(Outermost(function, Kind.OPAQUE, args, kwargs, is_compiled=True))
        self.compiled_frame = frame

    def leave_compiled(self) -> None:
        """Note that the wrapper has turned dynamo off again."""
        call, frame, self.compiled_frame = self.outermost, self.compiled_frame, None
        if call and call.is_compiled and frame:
            if call.record:
                call.record[0].gap = COMPILED
                self.end(call, interception.compiled_result(frame))
            self.outermost = None
            self.update_mode()

    def forget_ended_compiled_call(self) -> None:
        """Catch up with a compiled function whose end went unseen, because the last listener left during it."""
        if self.compiled_frame and all(
            frame is not self.compiled_frame for frame, _ in traceback.walk_stack(sys._getframe())
        ):
            if self.outermost:
                self.outermost.record = None
            self.leave_compiled()

    def _count_module_call(self) -> None:
        self._calls_without_grad = 0 if torch.is_grad_enabled() else self._calls_without_grad + 1
        self._is_idle = self._calls_without_grad >= _MAX_MODULE_CALLS_WITHOUT_GRAD or self._overflows > 1
        if self._calls_without_grad == _MAX_MODULE_CALLS_WITHOUT_GRAD:
            with self:
                self._safely(self.tape.end_pass)

    def wake(self) -> None:
        """Record again, since a training step may be about to start."""
        if torch.is_grad_enabled():
            self._is_idle, self._overflows = False, 0

    def restart(self, batch: Any) -> None:
        """Start a step."""
        with self:
            self._abandon_outermost()
            self._safely(self.tape.restart, batch)
            if self._backward_passes:
                self._recent_backward_passes.append(self._backward_passes)
            self._is_idle = False
            self._calls_without_grad = self._overflows = self._backward_passes = 0

    def backward_ended(self) -> None:
        """End a forward pass. After what has lately been the step's last one, clipping runs with the mode off."""
        with self:
            self._abandon_outermost()
            self._safely(self.tape.end_pass)
            self._backward_passes += 1
            self._overflows = 0
            self._is_idle = self._backward_passes == max(self._recent_backward_passes, default=0)

    def _abandon_outermost(self) -> None:
        """Never replay a call that trains. If it is a module whose `forward` is the loop, record that loop."""
        if call := self.outermost:
            call.record, call.kind = None, Kind.IGNORED
            if isinstance(call.function, nn.Module) and not self.compiled_frame:
                self.outermost, self.is_in_module = None, False

    def tell(self, message: Callable[[Listener], Any]) -> bool:
        """Call each listener while paused, and return whether any answered True."""
        with self:
            answers = [message(listener) for listener in self._listeners()]
        return any(answers)

    def report(self, error: BaseException) -> None:
        """Tell the listeners of an exception that is leaving the outermost call."""
        recording = self._outermost_recording()
        self.tell(lambda listener: listener.raised(error, recording))

    def may_go_on(self, error: Exception) -> bool:
        """Ask the listeners whether the step may go on after an invalid argument."""
        recording = self._outermost_recording()
        return recording is not None and self.tell(lambda listener: listener.invalid_argument(error, recording))

    def _outermost_recording(self) -> Recording | None:
        if (call := self.outermost) is None or call.kind is Kind.IGNORED:
            return None
        if not call.record:
            call.record = self._safely(self.tape.begin, call.function, call.kind, True, call.args, call.kwargs)
            if not call.record:
                return None
            call.record[0].gap = "the call was recorded only after it had failed"
        return self.tape.capture_call(call.record[0])

    def _safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do the recorder's own work, whose failure must not reach the user's code."""
        try:
            return work(*args)
        except failures():
            logger.debug("A call could not be recorded.", exc_info=True)
            return None
