"""Whether the user's own code expects an error that is raised now. Only its source shows that."""

import ast
import inspect
import sys
import traceback
from contextlib import suppress
from itertools import pairwise
from typing import Any

from surefoot._diagnosis.source import UNKNOWN, Statement, in_scope, name_of, names_in, path_to, source_of
from surefoot._recording.frames import is_users
from surefoot._recording.loop_exits import LOOPS, updates

_CATCH_ALL = {"Exception", "BaseException", "RuntimeError"}


def is_handled(error: BaseException, *, only_in_loop: bool = False) -> bool:
    """Return whether an `except` clause or a context manager would take the error, and not raise or exit.

    One that would also take `TrainingDiverged` counts only inside the training loop. Around it, it notes that the run
    was lost.
    """
    names, has_update = {kind.__name__ for kind in type(error).__mro__}, False
    left = [*traceback.walk_tb(error.__traceback__)][::-1]
    for depth, (frame, line) in enumerate([*left, *traceback.walk_stack(sys._getframe())]):
        if (
            frame.f_globals.get("__name__", "").startswith(("torch.", "surefoot."))
            or frame.f_code.co_name == "<lambda>"
        ):
            continue
        statement = Statement(frame, line)
        for outer, inner in reversed(list(pairwise(statement.path))):
            if inner not in getattr(outer, "body", ()):
                continue
            if isinstance(outer, LOOPS):
                has_update |= updates(outer)
                if has_update or not is_users(statement.filename):
                    names = set() if only_in_loop else names - _CATCH_ALL
            elif depth >= len(left) and is_users(statement.filename) and _takes(statement, outer, error, names):
                return True
        has_update |= updates(statement.path[0])
    return False


def _takes(statement: Statement, node: ast.AST, error: BaseException, names: set[str]) -> bool:
    if isinstance(node, ast.With):
        return any(_suppresses(statement, item.context_expr, error, names) for item in node.items)
    for handler in getattr(node, "handlers", ()):
        if not names.isdisjoint(_kinds(statement, handler.type) if handler.type else {"BaseException"}):
            return not _leaves(handler, error)
    return False


def _kinds(statement: Statement, expression: ast.AST) -> set[str]:
    """Return the names of the classes in an expression, also where a variable holds them."""
    values = [statement.lookup(node) for node in ast.walk(expression)]
    held = [each for value in values for each in (value if isinstance(value, (tuple, list)) else [value])]
    return names_in(expression) | {each.__name__ for each in held if isinstance(each, type)}


def _suppresses(statement: Statement, expression: ast.expr, error: BaseException, names: set[str]) -> bool:
    made_by = expression.func if isinstance(expression, ast.Call) else expression
    manager = statement.lookup(made_by)
    if manager is suppress:
        return not names.isdisjoint(_kinds(statement, expression))
    if manager is UNKNOWN:
        return False
    if exit_method := getattr(manager if isinstance(manager, type) else type(manager), "__exit__", None):
        results = [node.value for node in _body_of(exit_method) if isinstance(node, ast.Return) and node.value]
        kinds = set().union(*map(names_in, _body_of(exit_method)))
        is_named = "Exception" in names or not names.isdisjoint(kinds)
        return is_named and any(not isinstance(each, ast.Constant) or each.value for each in results)
    around_yield = [node for node in _body_of(manager) if any(isinstance(each, ast.Yield) for each in ast.walk(node))]
    return any(_takes(statement, node, error, names) for node in around_yield if not isinstance(node, ast.With))


def _body_of(function: Any) -> list[ast.AST]:
    """Return all the statements of one of the user's functions."""
    code = inspect.unwrap(function).__code__ if inspect.isfunction(function) else None
    if code is None or not is_users(code.co_filename):
        return []
    last = max(line or 0 for _, _, line in code.co_lines())
    return list(in_scope(path_to(source_of(code.co_filename), last)[0]))


def _leaves(handler: ast.ExceptHandler, error: BaseException) -> bool:
    """One that may or may not raise is taken to go on, unless it looks for other words in the message."""
    ways_out = [node for node in in_scope(handler) if isinstance(node, ast.Raise) or _exits(node)]
    tests = [node.test for node in in_scope(handler) if isinstance(node, ast.If)]
    constants = [node.value for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant)]
    if ways_out and (words := [each.lower() for each in constants if isinstance(each, str)]):
        return not any(each in str(error).lower() for each in words)
    may_go_on = any(isinstance(node, (ast.Continue, ast.Return)) for node in in_scope(handler))
    is_about_error = any(handler.name in names_in(test) for test in tests)
    return bool(ways_out) and (is_about_error or (ways_out[-1] in handler.body and not may_go_on))


def _exits(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and name_of(getattr(node.value, "func", node)) in ("exit", "_exit", "quit")
