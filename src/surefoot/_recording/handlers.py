"""Whether the user's own code would catch an error that was raised now. Only its source shows that."""

import ast
import linecache
import sys
import traceback
from collections.abc import Iterator
from functools import lru_cache

from surefoot._recording.frames import is_users

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def is_handled(error: Exception) -> bool:
    """Return whether an `except` clause or a `suppress` would take the error, and not raise or exit."""
    names = {kind.__name__ for kind in type(error).__mro__}
    for frame, line in traceback.walk_stack(sys._getframe()):
        if line and is_users(filename := frame.f_code.co_filename):
            for caught, goes_on in _handlers("".join(linecache.getlines(filename)), line):
                if goes_on and not names.isdisjoint(caught):
                    return True
    return False


@lru_cache(maxsize=256)
def _handlers(source: str, line: int) -> list[tuple[set[str], bool]]:
    """Return the handlers around a line: the names of what each catches, and whether the program then goes on."""
    try:
        return list(_around(ast.parse(source), line))
    except SyntaxError:  # the file has been edited
        return []


def _around(tree: ast.AST, line: int) -> Iterator[tuple[set[str], bool]]:
    nodes = [node for node in ast.walk(tree) if isinstance(node, (ast.Try, ast.With, *_SCOPES)) and _holds(node, line)]
    for node in reversed(nodes):
        if isinstance(node, _SCOPES):
            return
        if isinstance(node, ast.Try):
            for handler in node.handlers:
                yield _names(handler.type) if handler.type else {"BaseException"}, not _leaves(handler)
        else:
            yield from ((names, True) for item in node.items if "suppress" in (names := _names(item)))


def _holds(node: ast.Try | ast.With | ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, line: int) -> bool:
    body = node.body if isinstance(node.body, list) else [node.body]
    return body[0].lineno <= line <= (body[-1].end_lineno or line)


def _leaves(handler: ast.ExceptHandler) -> bool:
    return any(isinstance(node, ast.Raise) for node in ast.walk(handler)) or "exit" in _names(handler)


def _names(tree: ast.AST) -> set[str]:
    named = (node for node in ast.walk(tree) if isinstance(node, (ast.Name, ast.Attribute)))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in named}
