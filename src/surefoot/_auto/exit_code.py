"""Has `surefoot run` exit with 3 where the script would exit with 0, although none of its runs has trained."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot._auto.summary import Summary
from surefoot._patching import PatchGroup, around

if TYPE_CHECKING:
    from surefoot._incidents.log import IncidentLog

NOTHING_TRAINED = 3


class ExitCode:
    """The runs may be in child processes, which add a line to the file `reports` for each change of one."""

    def __init__(self, reports: Path, *, is_first_process: bool) -> None:
        self._reports, self._first_process = reports, os.getpid() if is_first_process else None
        self._has_trained: dict[str, bool] = {}
        self._script_failed = False
        self._summary: Summary | None = None
        if is_first_process:
            atexit.register(self._at_exit)
            PatchGroup[ExitCode]("run", exit=around(self._exit)).subscribe(self)

    def follow(self, summary: Summary) -> None:
        self._summary, summary.on_change = summary, self._note

    def _note(self, log: "IncidentLog") -> None:
        run, has_trained = f"{os.getpid()}-{id(log)}", bool(log.has_updated) and not log.is_lost
        if os.getpid() == self._first_process:
            self._has_trained[run] = has_trained
        else:
            with suppress(OSError), self._reports.open("a", encoding="ascii") as file:
                file.write(f"{run} {has_trained}\n")

    def _exit(self, leave: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            leave(*args, **kwargs)
        except SystemExit as error:
            self._script_failed = error.code not in (None, 0)
            raise

    def _at_exit(self) -> None:
        if os.getpid() != self._first_process:
            return
        with suppress(OSError):
            for line in self._reports.read_text(encoding="ascii").splitlines():
                self._has_trained[line.partition(" ")[0]] = line.endswith("True")
            self._reports.unlink()
        is_all_known = not (self._summary and self._summary.refusals)
        script_failed = self._script_failed or hasattr(sys, "last_value")
        if self._has_trained and not any(self._has_trained.values()) and is_all_known and not script_failed:
            with suppress(OSError, ValueError):  # the program has closed the stream
                print(f"surefoot: nothing was trained, so the exit code is {NOTHING_TRAINED}.", file=sys.stderr)
            vars(sys)["_surefoot_exit"] = _ExitWhenFreed()


class _ExitWhenFreed:
    """Python clears `sys` last, so by then the script's files have been closed as usual."""

    def __init__(self) -> None:
        self._streams, self._exit, self._code = (sys.stdout, sys.stderr), os._exit, NOTHING_TRAINED

    def __del__(self) -> None:
        try:
            for stream in self._streams:
                stream.flush()
        finally:
            self._exit(self._code)
