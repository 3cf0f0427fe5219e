"""The process's one recorder: its listeners, and what they ask of it."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from surefoot._compat import compiler, interception
from surefoot._compat.probing import Feature
from surefoot._patching import ignore
from surefoot._recording.patches import PATCHES
from surefoot._recording.recording import Recording
from surefoot._recording.thread import Listener, RecordingThread, local, module_call


def _probe() -> None:
    interception.probe()
    compiler.show_dynamo_the_originals()
    PATCHES.probe()


INTERCEPTION = Feature(_probe, without="Steps are not recorded, so faults are found but not explained.")


class Subscription(NamedTuple):
    """`remove()` ends a subscription, as the listener's collection also does."""

    remove: Callable[[], object]


class Recorder:
    """Records on each thread that subscribes or calls `restart`, for as long as it has a listener."""

    def __init__(self) -> None:
        self._threads: weakref.WeakSet[RecordingThread] = weakref.WeakSet()
        self._listeners: list[weakref.ref[Listener]] = []
        self._remove_patches: Callable[[], object] | None = None
        self._lock = threading.RLock()

    def subscribe(self, listener: Any) -> Subscription:
        """Start to record for a listener, which is held weakly."""
        if not INTERCEPTION:
            return Subscription(ignore)
        with self._lock:
            self._listeners.append(reference := weakref.ref(listener, lambda _: self._unsubscribe(reference)))
            self._remove_patches = self._remove_patches or PATCHES.subscribe(self)
            for thread in list(self._threads):
                thread.other_models.clear()
            self._activate(self.paused())
        return Subscription(lambda: self._unsubscribe(reference))

    def _activate(self, thread: RecordingThread) -> None:
        thread.is_active = True
        module_call.is_shared = sum(other.is_active for other in list(self._threads)) > 1
        thread.forget_ended_compiled_call()
        thread.update_mode()

    def _unsubscribe(self, reference: object = None) -> None:
        """Remove everything if no listener is left. The patches stay until they have turned off every mode.

        Only its own thread can turn a mode off, and not from within its handler, where a collection may happen.
        """
        with self._lock:
            self._listeners[:] = [other for other in list(self._listeners) if other is not reference]
            if self._listeners:
                return
            own, threads = self.paused(), list(self._threads)
            for thread in threads:
                thread.deactivate()
            module_call.is_shared = any(thread.is_mode_on for thread in threads if thread is not own)
            own.update_mode()
            if self._remove_patches and not any(thread.is_mode_on for thread in threads):
                remove, self._remove_patches = self._remove_patches, None
                remove()

    def paused(self) -> RecordingThread:
        """Return a re-entrant context manager in which this thread records and reports nothing."""
        if (thread := local.thread) is None:
            thread = local.thread = RecordingThread(self._listeners, self._unsubscribe)
            self._threads.add(thread)
        return thread

    def capture(self, value: Tensor | None) -> Recording | None:
        """Return the recording of a value, or with None, of all calls since the last backward pass."""
        if (thread := local.thread) is None or not thread.is_active:
            return None
        if thread.pauses:
            return thread.tape.capture(value)
        with thread:
            return thread.tape.capture(value)

    def restart(self, batch: Any = None) -> None:
        """Forget the calls so far, and record on. With a `batch`, recordings have inputs of its structure."""
        if self._listeners:
            thread = local.thread or self.paused()
            if thread.compiled_frame or not thread.is_active:
                self._activate(thread)
            if thread.pauses:
                return thread.restart(batch)
            with thread:
                thread.restart(batch)
        return None

    def forget(self, tensors: list[Tensor]) -> None:
        """Forget the calls that made these tensors, or a replay would make a trained bare tensor anew."""
        self.paused().tape.forget(tensors)

    def clear(self) -> None:
        """Let go of the models that this thread has called."""
        self.paused().tape.clear()

    def take_flags(self) -> list[Tensor | float]:
        """Return, once, values that are not finite if a kernel on an accelerator was spared an invalid argument."""
        if (thread := local.thread) is None or not thread.flags:
            return []
        flags, thread.flags = thread.flags, {}
        return list(flags.values())


recorder = Recorder()
