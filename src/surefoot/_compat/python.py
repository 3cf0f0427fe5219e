"""What Python 3.11 has and 3.10 lacks."""

import linecache
import re
from functools import cache
from types import CodeType

_SCOPE = re.compile(r"(class|(?:async +)?def) +(\w+)")


def qualified_name(code: CodeType) -> str:
    """Return "Encoder.forward" for the code of that method."""
    return getattr(code, "co_qualname", None) or _name_from_source(code.co_filename, code.co_firstlineno, code.co_name)


@cache
def _name_from_source(filename: str, lineno: int, name: str) -> str:
    lines = linecache.getlines(filename)[:lineno]
    if len(lines) < lineno or name == "<module>":
        return name
    scopes: list[tuple[str, ...]] = []
    indent = len(lines[-1]) - len(lines[-1].lstrip())
    for line in reversed(lines):
        text = line.lstrip()
        if (text[:1].isalpha() or text[:1] == "_") and len(line) - len(text) < indent:
            indent = len(line) - len(text)
            scopes += [match.groups()] if (match := _SCOPE.match(text)) else []
    if scopes and scopes[0][1] == name and not lines[-1].lstrip().startswith(("def ", "@")):
        del scopes[0]  # a replay's code begins in the middle of the function that it stands for
    return "".join(f"{scope}." if kind == "class" else f"{scope}.<locals>." for kind, scope in reversed(scopes)) + name


def add_note(error: BaseException, note: str) -> None:
    """Add a note to an error, which Python 3.10 keeps but does not print."""
    error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined, unused-ignore]
