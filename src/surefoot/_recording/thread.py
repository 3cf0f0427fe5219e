"""Decides, for one thread, which calls are recorded, and keeps the function mode off for all others."""

import logging
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surefoot._compat import compiler, graph, interception
from surefoot._compat.cuda import is_capturing
from surefoot._failures import failures
from surefoot._patching import own_calls
from surefoot._recording.calls import Kind, classify
from surefoot._recording.module_calls import ModuleCallSwitch
from surefoot._recording.recording import COMPILED, Recording, Unrecorded
from surefoot._recording.tape import Outermost, Tape
from surefoot._recording.tiny_calls import MANY_CALLS, TinyCalls

logger = logging.getLogger("surefoot")

# Without a backward pass, more calls than these are an evaluation, a rollout or the code after training.
_MAX_CALLS, _MAX_MODULE_CALLS_WITHOUT_TRAINING = 10_000, 16
# A model that is called more often than this between two steps is no teacher or encoder of the one that trains.
_MAX_CALLS_OF_A_TEACHER = 100


class Listener(Protocol):
    """What the recorder reports, to those that have the method. It is paused meanwhile."""

    #: Whether its steps are known to begin with a call of its own model, so that it needs no other model before that.
    calls_its_model: bool
    #: Whether it needs a recording also of a step that takes much longer for it.
    needs_every_step: bool

    def module_called(self, module: nn.Module) -> bool:
        """An outermost module is about to be called by the loop. Return whether it is this listener's."""

    def module_evaluated(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Such a call, made with grad disabled, has returned."""

    def invalid_argument(self, error: Exception, recording: Recording) -> bool:
        """A function rejected a value. Return True to go on with stand-in values, as the step will be skipped."""

    def raised(self, error: BaseException, recording: Recording | None) -> None:
        """An exception is leaving a recorded call or an outermost module."""


class Reader(Protocol):
    """Is shown live calls once they have returned, and changes nothing. Each call costs time, so it soon leaves."""

    def enters(self, module: nn.Module) -> bool:
        """Return whether to be shown the calls inside an outermost module too."""

    def read(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """`function` is one of torch's, or an outermost module."""


class RecordingThread(TorchFunctionMode):
    """The recorder's state on one thread. It is on torch's stack of modes only while the loop's own code runs."""

    def __init__(self, listeners: "list[weakref.ref[Listener]]", on_inactive: Callable[[], None]) -> None:
        self._listeners, self._on_inactive = listeners, on_inactive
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
        self.is_idle = False
        #: Whether the mode stays on until the update all the same, to see the loop detach its hidden state.
        self._follows_state = False
        #: The listener's model that was last called with gradients on.
        self._trained: Callable[[], nn.Module | None] = lambda: None
        #: Whether this whole step goes unrecorded, because its calls are too many and too small.
        self._is_resting, self._tiny_calls = False, TinyCalls()
        #: What gradient clipping has left, for as long as the mode has seen nothing that could change a gradient.
        self.clipped: object = None
        #: Each is shown the function and the arguments of every call from the loop's own code.
        self.watchers: list[weakref.WeakMethod[Callable[[Any, Any, Any], None]]] = []
        self.readers: weakref.WeakSet[Reader] | None = None
        #: Whether the mode stays on for them inside the running module.
        self._is_read_inside = False
        #: By id, the modules that have been seen to train or evaluate apart from every listener's model.
        self.other_models: dict[int, weakref.ref[nn.Module]] = {}
        #: The ids of those that have run in this forward pass, and of the modules that a listener's steps use.
        self._others_called: set[int] = set()
        self._in_steps: set[int] = set()
        #: Whether a listener's model has been called with gradients on in this forward pass.
        self._is_training = False
        #: Whether the latest module was one of those others, so that no listener needs to see the backward pass.
        self.runs_other_model = False
        self._calls_without_training = self.overflows = self._backward_passes = 0
        self._recent_backward_passes: deque[int] = deque(maxlen=4)

    def update_mode(self) -> None:
        """Put the mode on the stack or take it off, as the state requires."""
        is_in_loop = self.is_active and not (self.pauses or self.is_in_module)
        if self.is_active or self.is_mode_on:
            is_needed = is_in_loop or module_call.is_shared or (self._is_handling and not self.is_active)
            module_call.function.__code__ = module_call.codes[is_needed]
        records = (self._follows_state or not self.is_idle) and not self._is_resting
        on = is_in_loop and not self.outermost and (records or self.clipped is not None or bool(self.watchers))
        if not on:
            self.clipped = None
        if self.readers is not None and not (self.pauses or self.compiled_frame):
            on |= self._is_read_inside or (is_in_loop and not self.outermost)
        # While torch runs a mode's handler it holds the mode off the stack, and it always puts it back.
        if on != self.is_mode_on and not self._is_handling:
            if interception.mode_depth() != self.is_mode_on:  # there are other modes
                interception.set_mode(self, on=on)
            elif on:
                interception.push_mode(self)
            else:
                interception.pop_mode()
            self.is_mode_on = on

    def __enter__(self) -> "RecordingThread":
        """Pause."""
        self.pauses += 1
        if self.pauses == 1:
            self.update_mode()
        return self

    def __exit__(self, *_: object) -> None:
        self.pauses = max(self.pauses - 1, 0)
        if not self.pauses:
            self.update_mode()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Leave one pause for a while, as for an optimizer's closure."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def is_watching(self) -> bool:
        """Return whether calls on this thread are the user's, and are made on real tensors."""
        if self._is_handling and not self.outermost:  # inside a call that the mode has passed on unrecorded
            return False
        return self.is_active and not (self.pauses or own_calls.depth) and interception.is_plain_forward()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or self._is_handling:
            return func(*args, **kwargs)
        kind, is_random = classify(func)
        if self.clipped is not None:
            first = args[0] if args else None
            is_scalar = kind in (Kind.EXPORT, Kind.MOVE) and isinstance(first, Tensor) and not first.dim()
            if not (is_scalar or (kind is Kind.IGNORED and not isinstance(first, Tensor))):
                self.clipped = None
        is_off = self.is_idle or self._is_resting
        is_passed_on = kind is Kind.IGNORED or is_off or self.outermost or not self.is_watching()
        self._is_handling = True
        try:
            for reference in () if self._is_read_inside else self.watchers:
                if watcher := reference():
                    self._safely(watcher, func, args, kwargs)
            if is_passed_on:
                result = func(*args, **kwargs)
                if self._follows_state and kind is not Kind.IGNORED and not (self.is_in_module or own_calls.depth):
                    self._safely(self.tape.note_computed, kind, args, result)
            elif interception.in_custom_forward():
                self._safely(self._note_custom_function, sys._getframe(1))
                result = func(*args, **kwargs)
            elif (site := (id(sys._getframe(1).f_code), sys._getframe(1).f_lasti)) not in self.tape.unneeded_sites:
                result = self.run(func, Outermost(func, kind, args, kwargs, is_random, site))
            else:
                result = func(*args, **kwargs)
                if isinstance(result, Tensor) and result.requires_grad and torch.is_grad_enabled():
                    self.tape.need_site(site)
                elif self.tape.has_state:
                    self._safely(self.tape.note_computed, kind, args, result)
                elif kind is Kind.MOVE and args and isinstance(args[0], Tensor) and isinstance(result, Tensor):
                    self.tape.note_moved(args[0], result)
            if self.readers is not None:
                self._show(func, args, kwargs, result)
            return result
        finally:
            self._is_handling = False

    def show_calls_to(self, reader: Reader, *, on: bool) -> None:
        """Add or remove a reader, which is held weakly. Call it while paused, or from a reader."""
        readers = {each for each in self.readers or () if each is not reader} | ({reader} if on else set())
        self.readers = weakref.WeakSet(readers) if readers else None

    def _show(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not (self.pauses or own_calls.depth) and interception.is_plain_forward():
            for reader in list(self.readers or ()):
                self._safely(reader.read, function, args, kwargs, result)
            self.readers = self.readers or None

    def _read_inside(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            self._is_read_inside = True
            self.update_mode()
            return run(*args, **kwargs)
        finally:
            self._is_read_inside = False
            self.update_mode()

    def _note_custom_function(self, frame: FrameType) -> None:
        """Record, from inside, a Function whose `apply` was bound to a name before it could be replaced."""
        nodes = range(graph.nodes_made() - 1, graph.nodes_made())
        if (self.tape.calls and self.tape.calls[-1].nodes == nodes) or not (
            found := interception.custom_function_call(frame)
        ):
            return
        if record := self.tape.begin(Outermost(found[0], Kind.OPAQUE, found[1], {})):
            record[0].nodes, record[0].grad_enabled = nodes, True

    def run(self, run: Callable[..., Any], call: Outermost) -> Any:
        """Return `run(*call.args, **call.kwargs)`, and record it."""
        try:
            self._begin(call)
            try:
                result = run(*call.args, **call.kwargs)
            except BaseException as error:
                self._tell("raised", error, self._outermost_recording())
                raise
            try:
                if call.record:
                    self.tape.end(*call.record, result)
            except failures():
                _log_failure()
            return result
        finally:
            self.outermost = None
            if not (self._is_handling or self.is_in_module):
                self.update_mode()

    def run_module(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run, report and record a module that no other module has called."""
        if self._follows_state:
            self._follows_state = False
            self.update_mode()
        self.runs_other_model = is_other = not self._is_training and id(module) in self.other_models
        if is_other:
            self._others_called.add(id(module))
        if is_other and self.is_idle:
            module_call.function.__code__ = module_call.codes[module_call.is_shared]
            try:
                return call(module, *args, **kwargs)
            finally:
                module_call.function.__code__ = module_call.codes[True]
        if not self.is_watching():
            if self.is_mode_on and not self.is_active:
                self._on_inactive()
            return call(module, *args, **kwargs)
        try:
            self.is_in_module = True
            self.update_mode()
            is_ours = not is_other and self._tell("module_called", module)
            if is_ours:
                self._in_steps.add(id(module))
                while self._others_called:  # it may have computed this one's input
                    self._in_steps.add(key := self._others_called.pop())
                    self.other_models.pop(key, None)
            if outer := self.outermost:  # such as a checkpointed function
                if outer.record:
                    outer.record[0].add_module(module, is_ours=is_ours)
                return call(module, *args, **kwargs)
            if is_ours and torch.is_grad_enabled():
                self._is_training, self._calls_without_training, self.is_idle = True, 0, self.overflows > 1
                self._trained = weakref.ref(module)
            else:
                self._count_module_call(module, is_ours=is_ours, is_other=is_other)
            run = partial(call, module)
            if self.readers is not None and any(reader.enters(module) for reader in list(self.readers)):
                run = partial(self._read_inside, run)
            result = self.run(run, Outermost(module, Kind.OPAQUE, args, kwargs, is_ours=is_ours))
            if self.readers is not None:
                self._show(module, args, kwargs, result)
            if not torch.is_grad_enabled():
                self._tell("module_evaluated", module, args, kwargs, result)
            return result
        finally:
            self.is_in_module = False
            self.update_mode()

    def _begin(self, call: Outermost) -> None:
        """Turn the mode off for a call, and note it."""
        self.outermost = call
        if self.is_mode_on and not self._is_handling:
            self.update_mode()
        if len(self.tape.calls) > _MAX_CALLS:
            self.overflows += 1
            self.is_idle = self.overflows > 1
            if self._is_training:
                self._safely(self._tiny_calls.note_pass, self.tape.calls, self.tape.input_shape)
            self._safely(self.tape.end_pass)
        try:
            if not (self.is_idle or self._is_resting or self.pauses or torch.is_inference_mode_enabled()):
                call.record = self.tape.begin(call)
        except failures():
            _log_failure()

    def enter_compiled(self, frame: FrameType) -> None:
        """Note that a compiled function's wrapper is turning dynamo on."""
        if (found := compiler.compiled_call(frame)) is None:
            return
        if self.outermost is None and not (self._is_handling or is_capturing()):
            function, args, kwargs = found
            self._begin(Outermost(function, Kind.OPAQUE, args, kwargs, is_compiled=True))
        self.compiled_frame = frame
        if self._is_read_inside:
            self.update_mode()

    def leave_compiled(self) -> None:
        """Note that the wrapper has turned dynamo off again."""
        call, frame, self.compiled_frame = self.outermost, self.compiled_frame, None
        if call and call.is_compiled and frame:
            if call.record:
                call.record[0].gap = COMPILED
                self._safely(self.tape.end, *call.record, compiler.compiled_result(frame))
            self.outermost = None
            self.update_mode()
        elif self._is_read_inside:
            self.update_mode()

    def forget_ended_compiled_call(self) -> None:
        """Catch up with a compiled function whose end went unseen, because the last listener left during it."""
        if self.compiled_frame and all(
            frame is not self.compiled_frame for frame, _ in traceback.walk_stack(sys._getframe())
        ):
            if self.outermost:
                self.outermost.record = None
            self.leave_compiled()

    def _count_module_call(self, module: nn.Module, *, is_ours: bool, is_other: bool) -> None:
        is_apart = not (is_ours or self._is_training) and self._listeners_call_their_models()
        self._calls_without_training = (
            self._calls_without_training + 1 if is_apart or not torch.is_grad_enabled() else 0
        )
        is_long = self._calls_without_training >= _MAX_MODULE_CALLS_WITHOUT_TRAINING
        self.is_idle = is_other or is_long or self.overflows > 1
        if self._calls_without_training == _MAX_MODULE_CALLS_WITHOUT_TRAINING:
            self._safely(self.tape.end_pass)
        if is_apart and self._calls_without_training > _MAX_CALLS_OF_A_TEACHER:
            self._leave_alone(module)

    def _listeners_call_their_models(self) -> bool:
        return all(getattr(reference(), "calls_its_model", True) for reference in list(self._listeners))

    def _needs_every_step(self) -> bool:
        return any(getattr(reference(), "needs_every_step", False) for reference in list(self._listeners))

    def _leave_alone(self, module: nn.Module) -> None:
        self.other_models[id(module)] = weakref.ref(module, partial(self.other_models.pop, id(module)))

    def wake(self) -> None:
        """Record again, since a training step may be about to start."""
        if torch.is_grad_enabled() and self._calls_without_training < _MAX_CALLS_OF_A_TEACHER:
            self.is_idle, self.overflows = False, 0

    def restart(self, batch: Any) -> None:
        """Start a step. Call it while paused."""
        if self.outermost:
            self._abandon(self.outermost)
        if batch is not None or self.tape.calls or self.tape.batch:
            self._safely(self.tape.restart, batch)
        if self._backward_passes:
            self._recent_backward_passes.append(self._backward_passes)
        elif self.other_models:  # the step's backward pass may have been taken for one of theirs
            self.other_models.clear()
        self._is_resting = self._tiny_calls.count > 0 and self._tiny_calls.may_rest() and not self._needs_every_step()
        if self._is_resting:
            self.tape.input_shape = self._tiny_calls.input_shape
        self.is_idle = self._follows_state = self._is_training = self.runs_other_model = False
        self._calls_without_training = self.overflows = self._backward_passes = 0

    def backward_ended(self, *, is_ours: bool = True) -> None:
        """End a forward pass, while paused. After what has lately been the step's last one, the mode stays off."""
        if not self.is_active:
            return
        if self.outermost:
            self._abandon(self.outermost)
        is_apart = self.runs_other_model or (not (is_ours or self._is_training) and self._listeners_call_their_models())
        for call in self.tape.calls if is_apart else ():
            for module in call.modules:
                if id(module) not in self._in_steps:
                    self._leave_alone(module)
        self._others_called.clear()
        if len(self.tape.calls) >= MANY_CALLS and self._is_training:
            self._safely(self._tiny_calls.note_pass, self.tape.calls, self.tape.input_shape)
        elif self.tape.calls and not self.overflows:
            self._tiny_calls.count = 0
        if self.tape.calls:
            self._safely(self.tape.end_pass)
        self._backward_passes += not is_apart
        self._calls_without_training += is_apart
        self.overflows, self._is_training, self.runs_other_model = 0, False, False
        self.is_idle = is_apart or self._backward_passes == max(self._recent_backward_passes, default=0)
        self._follows_state = self.is_idle and self.tape.has_state and not is_apart

    def _abandon(self, call: Outermost) -> None:
        """Never replay a call that trains. If it is a module whose `forward` is the loop, record that loop."""
        call.record, call.kind = None, Kind.IGNORED
        if isinstance(call.function, nn.Module) and not self.compiled_frame:
            self.outermost, self.is_in_module, self._is_read_inside = None, False, False

    def _tell(self, event: str, *args: Any) -> bool:
        """Call each listener while paused, and return whether any answered True."""
        answer = False
        self.pauses += 1  # inside a call, where the mode is off already
        try:
            for reference in list(self._listeners):
                # One is held at a time, so that a listener can have the others collected.
                if (handle := getattr(reference(), event, None)) and handle(*args):
                    answer = True
        finally:
            self.pauses -= 1
        return answer

    def may_go_on(self, error: Exception) -> bool:
        """Ask the listeners whether the step may go on after an invalid argument."""
        recording = self._outermost_recording()
        return recording is not None and self._tell("invalid_argument", error, recording)

    def _outermost_recording(self) -> Recording | None:
        if (call := self.outermost) is None or call.kind is Kind.IGNORED:
            return None
        if self._is_resting:  # a replay of this call alone would take the model's output for bad data
            module = call.function if call.is_ours else self._trained() if self._is_training else None
            return None if module is None else Unrecorded(module)
        if not call.record:
            call.record = self._safely(self.tape.begin, call)
            if not call.record:
                return None
            call.record[0].gap = "the call was recorded only after it had failed"
        return self.tape.capture_call(call.record[0])

    def _safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do the recorder's own work, whose failure must not reach the user's code."""
        try:
            return work(*args)
        except failures():
            return _log_failure()


def _log_failure() -> Any:
    logger.debug("A call could not be recorded.", exc_info=True)


class _Local(threading.local):
    thread: RecordingThread | None = None


local, module_call = _Local(), ModuleCallSwitch()
