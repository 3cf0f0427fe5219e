"""Prepares each Python process of the script before its first line, and ends it. Imports no torch."""

import atexit
import fcntl
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from surefoot._alerts import outbox
from surefoot._auto import auto
from surefoot._patching import PatchGroup, around
from surefoot._preflight.clock import Clock
from surefoot._preflight.files import Files, disable_commands
from surefoot._preflight.settings import Settings
from surefoot._preflight.trackers import Trackers
from surefoot._records.text import first_line, short_path

if TYPE_CHECKING:
    from surefoot._preflight.follower import Follower

# Before training these fetch and stage data. From then on they copy checkpoints.
_COPYING_COMMANDS = (
    "cp",
    "ln",
    "rsync",
    "scp",
    "rclone",
    "aws",
    "s3cmd",
    "s5cmd",
    "gsutil",
    "gcloud",
    "azcopy",
    "hdfs",
)
# The supervisor ends a finished script at once, unless it has been killed itself.
_SECONDS_TO_BE_KILLED = 30

_scripts: list["Script"] = []


def start() -> None:
    _scripts.append(Script(Settings.from_environment()))


class Script:
    """Turns on `auto`, and follows each guard from the time that the script builds an optimizer."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._clock = settings, Clock(settings.seconds)
        self._lock_process_group()
        self._protections = Files(settings.scratch), Trackers(settings.scratch)
        self._follower: Follower | None = None
        self._training_process: int | None = None
        self._error: str | None = None
        self._has_failed = False
        outbox.is_enabled = False
        self._session = auto(directory=None, ignore=settings.ignore)
        self._session.prints_summary = False
        atexit.register(self._at_exit)  # after `auto`, so that it runs before that closes the guards
        self._patches = PatchGroup[Script](
            "preflight",
            optimizer_built=around(self._optimizer_built),
            backward=around(self._backward),
            excepthook=around(self._excepthook),
            exit=around(self._exit),
            exit_at_once=around(self._exit_at_once),
        )
        self._patches.subscribe(self)

    def _lock_process_group(self) -> None:
        """A launcher may start each rank in a group of its own, which the supervisor must end too."""
        if os.getpgrp() == os.getpid():
            descriptor = os.open(self._settings.process_groups / str(os.getpid()), os.O_CREAT | os.O_RDWR)
            fcntl.flock(descriptor, fcntl.LOCK_EX)

    def _optimizer_built(self, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        init(*args, **kwargs)
        if not sys.modules["torch"].compiler.is_compiling():
            self._follow()

    def _backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Start the clock also in a script that no guard follows."""
        if not (self._clock.is_running or sys.modules["torch"].compiler.is_compiling()):
            self._follow()
            self._clock.start()
        return backward(*args, **kwargs)

    def _follow(self) -> None:
        if self._follower is None:
            from surefoot._preflight.follower import Follower

            self._follower = Follower(self._settings, self._clock, self._session.summary, self._finish)
            disable_commands(self._settings.commands, _COPYING_COMMANDS)
        self._training_process = os.getpid()

    def _excepthook(self, show: Callable[..., None], kind: type, error: BaseException, _: TracebackType) -> None:
        show(kind, error, error.__traceback__)
        self._error = _describe(error)

    def _exit(self, leave: Callable[..., None], code: object = None) -> None:
        """A spawned rank catches its error, and exits."""
        self._has_failed = code not in (None, 0)
        leave(code)

    def _exit_at_once(self, leave: Callable[[int], None], status: int) -> None:
        """This skips `atexit`, and is how every forked process ends."""
        try:
            self._has_failed = bool(status)
            self._at_exit()
        finally:
            leave(status)

    def _at_exit(self) -> None:
        self._clock.stop()
        if self._follower and self._training_process == os.getpid():
            self._training_process = None
            self._follower.script_ended(self._error, has_failed=self._has_failed)
            if self._clock.has_interrupted:
                self._finish()
        elif self._error and not self._follower:
            (self._settings.reports / f"{os.getpid()}.error").write_text(self._error)

    def _finish(self) -> NoReturn:
        """Leave without running any more of the script: no `finally`, no `atexit` and no signal handler."""
        self._clock.stop()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        self._settings.finished.touch()
        time.sleep(_SECONDS_TO_BE_KILLED)
        os.killpg(0, signal.SIGKILL)
        raise SystemExit


def _describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "-packages" not in frame.filename and not frame.filename.startswith("<")]
    place = "".join(f" at {short_path(frame.filename)}:{frame.lineno}" for frame in (own or frames)[-1:])
    return f"{type(error).__name__}{place}: {first_line(error)}".removesuffix(": ")
