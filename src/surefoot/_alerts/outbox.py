"""Hands alerts to Apprise and to Weights & Biases without waiting for them.

Apprise runs in a process of its own. There its URLs reach none of the program's log handlers, its imports draw from
none of the program's RNGs, and a receiver that hangs holds up nothing.
"""

import atexit
import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from surefoot._extras import needs_extra
from surefoot._failures import failures, ignoring_failures
from surefoot._options import Urls

logger = logging.getLogger("surefoot")

VARIABLE = "SUREFOOT_NOTIFY"
#: `surefoot preflight` turns this off.
is_enabled = True

_SECONDS_AT_EXIT, _SECONDS_TO_CHECK, _SECONDS_FOR_WANDB = 10, 60, 1
_MAX_CHARACTERS = 2000


class Alert(NamedTuple):
    title: str
    text: str
    is_lost: bool


def checked_urls(given: Urls | None) -> str:
    """Return the URLs as one text. Those in the environment, which the program did not choose, only get a warning."""
    if given is not None:
        urls = given if isinstance(given, str) else " ".join(given)
        check(urls)
        return urls
    return _usable(os.environ.get(VARIABLE, ""))


@cache
def _usable(urls: str) -> str:
    try:
        check(urls)
    except (ValueError, ImportError) as error:
        logger.warning("%s is set, but no alert will be sent. %s", VARIABLE, error)
        return ""
    return urls


@cache
def check(urls: str) -> None:
    """Raise if Apprise is missing or does not know a URL, which the message never quotes. Nothing is sent."""
    if not (urls.strip() and is_enabled):
        return
    with needs_extra("notify"):
        if find_spec("apprise") is None:
            raise ModuleNotFoundError(name="apprise")
    with suppress(OSError, subprocess.TimeoutExpired), _start_sender() as sender:
        try:
            problem, _ = sender.communicate(_line(urls), timeout=_SECONDS_TO_CHECK)
        finally:
            sender.kill()
        if problem:
            raise ValueError(problem.decode().strip())


def send(urls: str, alert: Alert) -> None:
    if not (urls.strip() and is_enabled):
        return
    try:
        key = os.getpid(), urls
        if key not in _senders or _senders[key].process.poll() is not None:
            _senders[key] = _Sender(urls)
        _senders[key].put(_line(alert._replace(text=alert.text[:_MAX_CHARACTERS])))
    except failures() as error:
        logger.warning("An alert was not sent: %s", error)
    if _is_exiting.is_set():
        _finish()


def send_to_wandb(alert: Alert) -> None:
    """W&B itself drops an alert whose title it has had in the last minute."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    if run is None or not is_enabled or any(thread.name == "surefoot-wandb" for thread in threading.enumerate()):
        return

    def publish() -> None:
        with suppress(Exception):
            run.alert(title=alert.title[:63], text=alert.text, level="ERROR" if alert.is_lost else "WARN")

    with ignoring_failures():
        (thread := threading.Thread(target=publish, name="surefoot-wandb", daemon=True)).start()
        thread.join(_SECONDS_FOR_WANDB)


class _Sender:
    def __init__(self, urls: str) -> None:
        self.process = _start_sender()
        self.put(_line(urls))
        self._listener = threading.Thread(target=self._log_problems, name="surefoot-alerts", daemon=True)
        with suppress(RuntimeError):  # Python is exiting
            self._listener.start()

    def put(self, line: bytes) -> None:
        assert self.process.stdin
        self.process.stdin.write(line)

    def _log_problems(self) -> None:
        for line in self.process.stdout or ():
            logger.warning("%s", line.decode().strip())

    def finish(self) -> None:
        """A forked worker may hold the pipe open, so the end is an empty line."""
        with suppress(OSError, RuntimeError, subprocess.TimeoutExpired):
            self.put(b"\n")
            self.process.wait(_SECONDS_AT_EXIT)
            self._listener.join(1)


def _start_sender() -> "subprocess.Popen[bytes]":
    """It is in a session of its own, so that Ctrl-C or a kill of the script's group leaves it to send what it has."""
    return subprocess.Popen(
        [sys.executable, str(Path(__file__).with_name("sender.py")), json.dumps(list(map(str, sys.path)))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        env={name: value for name, value in os.environ.items() if not name.startswith("SUREFOOT_")},
        start_new_session=True,
    )


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


@atexit.register
def _finish() -> None:
    _is_exiting.set()
    for key in [key for key in _senders if key[0] == os.getpid()]:
        _senders.pop(key).finish()


_senders: dict[tuple[int, str], _Sender] = {}
_is_exiting = threading.Event()
