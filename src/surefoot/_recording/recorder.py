"""The process's one recorder: its listeners, and what they ask of it."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor

from surefoot._compat.interception import INTERCEPTION
from surefoot._recording.patches import Patches
from surefoot._recording.recording import Recording
from surefoot._recording.thread import Listener, RecordingThread


class Subscription(NamedTuple):
    """`remove()` ends a subscription, as the listener's collection also does."""

    remove: Callable[[], None]


class _Local(threading.local):
    thread: RecordingThread | None = None


class Recorder:
    """Records on each thread that subscribes or calls `restart`, for as long as it has a listener."""

    def __init__(self) -> None:
        self._local = _Local()
        self._threads: weakref.WeakSet[RecordingThread] = weakref.WeakSet()
        self._references: dict[object, weakref.ref[Listener]] = {}
        self._patches: Patches | None = None
        self._lock = threading.RLock()

    def subscribe(self, listener: Listener) -> Subscription:
        """Start to record for a listener, which is held weakly."""
        key = object()
        with self._lock:
            self._references[key] = weakref.ref(listener, lambda _: self._unsubscribe(key))
            if INTERCEPTION:
                self._patches = self._patches or Patches(self._local, self._uninstall)
                self._activate()
        return Subscription(lambda: self._unsubscribe(key))

    def _activate(self) -> RecordingThread:
        thread = self._thread()
        thread.is_active = True
        thread.forget_ended_compiled_call()
        thread.update_mode()
        return thread

    def _unsubscribe(self, key: object) -> None:
        self._references.pop(key, None)
        self._uninstall()

    def _uninstall(self) -> None:
        """Remove everything if no listener is left. The patches stay until they have turned off every mode.

        Only its own thread can turn a mode off, and not from within its handler, where a collection may happen.
        """
        with self._lock:
            if self._references:
                return
            for thread in list(self._threads):
                thread.deactivate()
            self._thread().update_mode()
            if self._patches and not any(thread.is_mode_on for thread in self._threads):
                self._patches.remove()
                self._patches = None

    def _thread(self) -> RecordingThread:
        if (thread := self._local.thread) is None:
            thread = self._local.thread = RecordingThread(self._listeners)
            self._threads.add(thread)
        return thread

    def _listeners(self) -> Iterator[Listener]:
        """Hold one at a time, so that a listener can have the others collected."""
        listeners = (reference() for reference in list(self._references.values()))
        return (listener for listener in listeners if listener is not None)

    def capture(self, value: Tensor | None) -> Recording | None:
        """Return the recording of a value, or with None, of all calls since the last backward pass."""
        with (thread := self._thread()):
            return thread.tape.capture(value) if thread.is_active else None

    def restart(self, batch: Any = None) -> None:
        """Forget the calls so far, and record on. With a `batch`, recordings have inputs of its structure."""
        if self._patches and self._references:
            self._activate().restart(batch)

    def forget(self, tensors: list[Tensor]) -> None:
        """Forget the calls that made these tensors, or a replay would make a trained bare tensor anew."""
        self._thread().tape.forget(tensors)

    def clear(self) -> None:
        """Let go of the models that this thread has called."""
        self._thread().tape.clear()

    def backward_ended(self) -> None:
        """Note that a backward pass has ended. With gradient accumulation, the next micro-batch follows."""
        if (thread := self._thread()).is_active:
            thread.backward_ended()

    def take_flags(self) -> list[Tensor | float]:
        """Return, once, values that are not finite if a kernel on an accelerator was spared an invalid argument."""
        thread = self._thread()
        flags, thread.flags = thread.flags, {}
        return list(flags.values())

    def paused(self) -> AbstractContextManager[None]:
        """Return a re-entrant context manager in which this thread records and reports nothing."""
        return self._thread()

    @property
    def is_paused(self) -> bool:
        return bool(self._thread().pauses)

    def pause(self) -> None:
        """Enter `paused`."""
        self._thread().__enter__()

    def resume(self) -> None:
        """Leave `paused`."""
        self._thread().__exit__()


recorder = Recorder()
