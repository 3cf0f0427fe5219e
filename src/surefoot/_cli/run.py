"""`surefoot run`"""

import argparse
import os
import sys
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from surefoot._alerts import outbox
from surefoot._auto.launch import launch
from surefoot._auto.session import DEFAULTS, checked_options
from surefoot._errors import UsageError
from surefoot._options import Options


def configure(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each of the guard's options."""
    parser.usage = "surefoot run [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.allow_abbrev = False
    group = parser.add_argument_group("the options of surefoot.Guard", argument_default=argparse.SUPPRESS)
    for option in fields(Options):
        if option.name == "on_incident":
            continue
        kind: dict[str, Any] = {"type": option.type, "metavar": "N"}
        if option.type is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        elif get_origin(option.type) is Literal:
            kind = {"choices": get_args(option.type)}
        elif option.name in ("ignore", "notify"):
            kind = {"action": "append", "metavar": "KIND" if option.name == "ignore" else "URL"}
        elif option.name.endswith("directory"):
            kind = {"type": _folder, "metavar": "DIR"}
        default = f"${outbox.VARIABLE}" if option.name == "notify" else DEFAULTS.get(option.name, option.default)
        group.add_argument(f"--{option.name.replace('_', '-')}", help=f"default: {default}", **kind)
    add_program(parser)


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _folder(text: str) -> str | None:
    """The program may change its working folder."""
    return None if text.lower() in ("", "none") else os.path.abspath(text)


def program_of(args: argparse.Namespace, command: str) -> list[str]:
    """Return the arguments for Python."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise UsageError(f"{command} needs a script, or -m and a module: surefoot {command} train.py")
    if not (args.is_module or os.path.exists(program[0])):
        raise UsageError(f"there is no script {program[0]!r}. Put `surefoot {command}` in the place of `python`.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        advice = " Call surefoot.auto() in the script." * (command == "run")
        raise UsageError(f"{command} cannot work under python -E, -I or -S.{advice}")
    return ["-m"] * args.is_module + program


def run(args: argparse.Namespace) -> int:
    """Become the program."""
    program = program_of(args, "run")
    options = {option.name: getattr(args, option.name) for option in fields(Options) if option.name in args}
    if urls := options.pop("notify", None):  # every guard of the program reads it there
        os.environ[outbox.VARIABLE] = " ".join(urls)
    try:
        checked_options(options)
        outbox.check(os.environ.get(outbox.VARIABLE, ""))
    except ValueError as error:
        raise UsageError(str(error)) from None
    return launch(program, options)
