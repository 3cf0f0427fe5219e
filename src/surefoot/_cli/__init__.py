"""The `surefoot` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

_COMMANDS = {
    "preflight": "try the start of a training script, and say whether the job is going to fail",
    "run": "run a training script with every optimizer guarded, and no edit",
    "demo": "watch a small run die of a NaN, and the same run survive it",
    "show": "print the incidents in a folder",
    "report": "write the incidents in a folder as one HTML page",
    "check": "say what the guard would have seen in the log of a past run",
}
# How the loader, threads, C++ and torch say that memory has run out.
_OUT_OF_MEMORY = (
    "failed to map segment",
    "cannot map zero-fill pages",
    "cannot allocate memory",
    "can't allocate memory",
    "can't start new thread",
    "bad_alloc",
    "out of memory",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Whatever keeps it from an answer gives 2, since 1 is an answer."""
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except MemoryError:  # nothing can be allocated until the traceback, and the data in its frames, is let go
        pass
    except Exception as error:
        if not _is_out_of_memory(error):
            sys.excepthook(type(error), error, error.__traceback__)
            return 2
    os.write(2, b"surefoot: out of memory. Run the command with more memory, or on a smaller input.\n")
    return 2


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Libraries raise an error of their own for an import that has failed, with the first one as its context."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    return any(words in str(error).lower() for words in _OUT_OF_MEMORY) or _is_out_of_memory(error.__context__)


def _run(argv: Sequence[str]) -> int:
    # Imported here because memory may run out in an import too.
    from rich.console import Console

    from surefoot._errors import IncidentError, UsageError
    from surefoot._extras import MissingExtra
    from surefoot._records.text import printable
    from surefoot._versions import UnsupportedVersion

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names and source lines may not fit the locale
    try:
        args = _parse(argv)
        return int(args.run(args))
    except (UsageError, IncidentError, MissingExtra, UnsupportedVersion) as error:
        Console(stderr=True).out(f"surefoot: {printable(str(error))}", highlight=False)
        return 2


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="surefoot", description="Keeps PyTorch training runs from being lost to numerical failure."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        subparser = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if name in argv[:1]:  # the others' imports would only slow this one down
            command = import_module(f"{__name__}.{name}")
            command.configure(subparser)
            subparser.set_defaults(run=command.run)
    return parser.parse_args(argv)
