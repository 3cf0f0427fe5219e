"""Takes surefoot's wrappers out of a traceback, so that it reads as it would without them."""

import os
from pathlib import Path
from types import TracebackType

from surefoot._errors import TrainingDiverged

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
# These call the original on the user's behalf, so an error that ends in one of them is not surefoot's own.
_WRAPPERS = tuple(f"{_PACKAGE}{name}" for name in ("_recording", "_patching", "_auto"))


def hide_own_frames(error: BaseException) -> None:
    """Edit the tracebacks of an error and of those that led to it. An error in surefoot itself keeps its frames."""
    errors = [error]
    for each in errors:
        errors += [earlier for earlier in (each.__cause__, each.__context__) if earlier and earlier not in errors]
        entries = [each.__traceback__] if each.__traceback__ else []
        while entries and entries[-1].tb_next:
            entries.append(entries[-1].tb_next)
        last = _file_of(entries[-1]) if entries else ""
        if last.startswith(_PACKAGE) and not (last.startswith(_WRAPPERS) or isinstance(each, TrainingDiverged)):
            continue
        shown = None
        for entry in reversed(entries):
            if not _file_of(entry).startswith(_PACKAGE):
                shown = TracebackType(shown, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        each.__traceback__ = shown


def _file_of(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename
