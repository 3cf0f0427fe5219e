"""The program that sends alerts through Apprise. It imports nothing of surefoot.

Its argument is the parent's `sys.path`. It reads lines of JSON, first the URLs and then alerts, up to an empty line or
the end. It prints a line for each problem, and never a URL.
"""

import json
import os
import queue
import sys
import threading
import time
from contextlib import suppress
from typing import Any

# A sweep may lose a thousand runs. Past the first few messages, the alerts of so many seconds go out as one.
_AT_ONCE, _SECONDS_BETWEEN, _MAX_IN_MESSAGE = 10, 300, 5
_SECONDS_AFTER_END = 60
_FAILED = "An alert was not delivered: a receiver refused it or did not answer. Training goes on."


def main() -> None:
    urls = json.loads(sys.stdin.readline())
    alerts: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
    has_ended = threading.Event()
    threading.Thread(target=_read, args=(alerts, has_ended), daemon=True).start()
    sys.path[:] = json.loads(sys.argv[1])
    import apprise

    receivers = apprise.Apprise()
    if not receivers.add(urls):
        _report("Apprise does not accept a notify URL. A webhook's begins with jsons:// or json://, not https://.")
    sent = 0
    while first := alerts.get():
        group = [first]
        if sent >= _AT_ONCE:
            has_ended.wait(_SECONDS_BETWEEN)
            group += [alerts.get() for _ in range(alerts.qsize())]
        title, text, is_lost = _as_one(list(filter(None, group)))
        kind = apprise.NotifyType.FAILURE if is_lost else apprise.NotifyType.WARNING
        if not receivers.notify(title=title, body=text, notify_type=kind, body_format=apprise.NotifyFormat.TEXT):
            _report(_FAILED)
        sent += 1
        if not group[-1]:
            return


def _read(alerts: "queue.SimpleQueue[list[Any]]", has_ended: threading.Event) -> None:
    """Keep the pipe empty, so that the training process never waits for it."""
    with suppress(ValueError):
        for line in sys.stdin:
            alerts.put(json.loads(line))
    alerts.put([])
    has_ended.set()
    time.sleep(_SECONDS_AFTER_END)
    os._exit(1)


def _as_one(group: list[list[Any]]) -> list[Any]:
    """Lost runs come first."""
    if len(group) == 1:
        return group[0]
    group.sort(key=lambda alert: not alert[2])
    texts = [f"{title}\n{text}" for title, text, _ in group[:_MAX_IN_MESSAGE]]
    texts += [f"And {len(group) - _MAX_IN_MESSAGE:,} more."] * (len(group) > _MAX_IN_MESSAGE)
    return [f"{group[0][0]}, and {len(group) - 1:,} more", "\n\n".join(texts), group[0][2]]


def _report(problem: str) -> None:
    with suppress(OSError):  # the training process has ended
        print(problem, flush=True)


if __name__ == "__main__":
    main()
