"""Whether the user's own code expects an error that is raised now. Only its source shows that."""

import ast
import linecache
import sys
import traceback
from functools import lru_cache
from typing import Any

from surefoot._recording.frames import is_users

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_CATCH_ALL = {"Exception", "BaseException", "RuntimeError"}


def is_handled(error: Exception) -> bool:
    """Return whether an `except` clause or a `suppress` would take the error, and not raise or exit.

    One that would also take `TrainingDiverged` counts only inside the loop. Around it, it notes that the run was lost.
    """
    names = {kind.__name__ for kind in type(error).__mro__}
    for frame, line in traceback.walk_stack(sys._getframe()):
        filename = frame.f_code.co_filename
        if frame.f_globals.get("__name__", "").startswith(("torch.", "surefoot.")):
            continue
        for node in _statements_around("".join(linecache.getlines(filename)), line or 0):
            if isinstance(node, _LOOPS):
                names -= _CATCH_ALL
            elif is_users(filename) and not names.isdisjoint(_caught_by(node)):
                return True
    return False


@lru_cache(maxsize=8)
def parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # the file has been edited
        return ast.Module([], [])


@lru_cache(maxsize=256)
def _statements_around(source: str, line: int) -> list[ast.AST]:
    """Return the loops, `try` and `with` statements whose bodies hold a line, innermost first, within its function."""
    around: list[ast.AST] = []
    for node in ast.walk(parsed(source)):
        if isinstance(node, (ast.Try, ast.With, *_LOOPS, *_SCOPES)) and _holds(node.body, line):
            around = [] if isinstance(node, _SCOPES) else [node, *around]
    return around


def _holds(body: Any, line: int) -> bool:
    first, last = (body[0], body[-1]) if isinstance(body, list) else (body, body)
    return first.lineno <= line <= last.end_lineno


def _caught_by(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Try):
        kinds = [handler.type or ast.Name("BaseException") for handler in node.handlers if not _leaves(handler)]
        return set().union(*map(names_in, kinds))
    items = node.items if isinstance(node, ast.With) else []
    return set().union(*(names for names in map(names_in, items) if "suppress" in names))


def _leaves(handler: ast.ExceptHandler) -> bool:
    return any(isinstance(node, ast.Raise) for node in ast.walk(handler)) or "exit" in names_in(handler)


def names_in(tree: ast.AST) -> set[str]:
    named = (node for node in ast.walk(tree) if isinstance(node, (ast.Name, ast.Attribute)))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in named}
