"""Keeps the Trainer's console lines short, while its loggers get all that the guard reports."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from surefoot._patching import wrap

INCIDENTS = "surefoot/incidents"

# `surefoot check` needs the first two. The others are printed once they are not 0.
_ALWAYS_PRINTED = ("surefoot/steps", "surefoot/skips")
_PRINTED = ("surefoot/rollbacks", "surefoot/dropped_samples")
_PRINTERS = {"PrinterCallback", "ProgressCallback"}
# These print a warning that quotes any value that is not a number.
_WITHOUT_TEXT = {"MLflowCallback", "ClearMLCallback", "DVCLiveCallback"}


@contextmanager
def short_lines(trainer: Any, entry: dict[str, Any]) -> Iterator[None]:
    """Hide from the callbacks that print what they do not need of the guard's entry in the logs."""
    unprinted = [key for key in entry if not (key in _ALWAYS_PRINTED or (key in _PRINTED and entry[key]))]
    with ExitStack() as stack:
        for callback in trainer.callback_handler.callbacks:
            kinds = {kind.__name__ for kind in type(callback).__mro__}
            if hidden := unprinted if kinds & _PRINTERS else [INCIDENTS] if kinds & _WITHOUT_TEXT else None:
                stack.callback(wrap(callback, "on_log", partial(_log_without, hidden)))
        yield


def _log_without(keys: list[str], on_log: Callable[..., Any], *args: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
    # In place, since later callbacks see what this one changes.
    hidden = {key: logs.pop(key) for key in keys if key in logs}
    try:
        return on_log(*args, logs=logs, **kwargs)
    finally:
        logs.update(hidden)
