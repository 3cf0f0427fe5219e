"""Whether a training loop leaves off when its loss is not finite. Only its source shows that."""

import ast
import math
import re
import sys
import traceback
from collections.abc import Iterator
from functools import cached_property, lru_cache

from surefoot._diagnosis.source import name_of, names_in, path_to, source_of
from surefoot._recording.frames import is_users
from surefoot._recording.thread import local

LOOPS = (ast.For, ast.AsyncFor, ast.While)
_TESTS = {"isnan": math.isnan, "isinf": math.isinf, "isfinite": math.isfinite}
_MAY_HAVE_A_TEST = re.compile(r"isnan|isinf|isfinite|\b(\w+) != \1\b")


class Loop:
    """The user's code around the running call of a model."""

    def __init__(self) -> None:
        places = ((frame.f_code.co_filename, line or 0) for frame, line in traceback.walk_stack(sys._getframe()))
        self._stack = [place for place in places if is_users(place[0])]

    @cached_property
    def _blocks(self) -> list[tuple[str, int, ast.AST]]:
        """The functions and loops that one step runs in, innermost first, each with the line that it is at."""
        sources = {filename: source_of(filename) for filename, _ in self._stack}
        blocks, has_update = [], False
        for filename, line in self._stack if any(map(_MAY_HAVE_A_TEST.search, sources.values())) else ():
            scope, *inner = path_to(sources[filename], line)
            for block in (*(node for node in reversed(inner) if isinstance(node, LOOPS)), scope):
                blocks.append((filename, line, block))
                has_update |= updates(block)
                if has_update and block is not scope:
                    return blocks
        return []

    @property
    def may_leave(self) -> bool:
        return bool(self.exit_for(math.nan) or self.exit_for(math.inf))

    def exit_for(self, loss: float) -> tuple[str, int] | None:
        """Return the file and the line at which the loop is certain to be left over such a loss."""
        for filename, line, block in self._blocks:
            tests = [node for node in _unconditional(block) if isinstance(node, ast.If) and node.lineno > line]
            outcomes = [(node, _outcome(node.test, loss)) for node in tests]
            branches = [node.body if outcome else node.orelse for node, outcome in outcomes if outcome is not None]
            if branches:
                is_outermost = block is self._blocks[-1][2]
                exits = [each[-1].lineno for each in branches if each and _leaves(each[-1], is_loop=is_outermost)]
                return (filename, exits[0]) if len(exits) == len(branches) else None
        return None

    def has_open_pass(self) -> bool:
        """Return whether the loop has called the model since the last backward pass."""
        calls = local.thread.tape.calls if local.thread else ()
        places = (call.stack[-1] for call in calls if call.modules and call.grad_enabled and call.stack)
        return any([(code.co_filename, line)] == self._stack[:1] for code, line in places)


@lru_cache(maxsize=256)
def updates(block: ast.AST) -> bool:
    """Return whether a loop or a function has a backward pass or an update in it."""
    return any(isinstance(node, ast.Call) and name_of(node.func) in ("backward", "step") for node in ast.walk(block))


def _unconditional(block: ast.AST) -> Iterator[ast.stmt]:
    for node in getattr(block, "body", ()):
        yield from _unconditional(node) if isinstance(node, ast.With) else [node]


def _outcome(test: ast.expr, loss: float) -> bool | None:
    """Return what a test gives for a bad loss, or None unless it gives the opposite for a finite one."""
    match test:
        case ast.UnaryOp(op=ast.Not() | ast.Invert(), operand=inner):
            return None if (outcome := _outcome(inner, loss)) is None else not outcome
        case ast.BoolOp(op=operator, values=parts):
            decisive = isinstance(operator, ast.Or)
            return decisive if decisive in [_outcome(part, loss) for part in parts] else None
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return _outcome(left, loss) or _outcome(right, loss) or None
        case ast.Compare(left=left, ops=[ast.NotEq()], comparators=[right]) if ast.dump(left) == ast.dump(right):
            return math.isnan(loss) or None
        case ast.Call(func=function) if check := _TESTS.get(name_of(function) or ""):
            return check(loss) if check(loss) is not check(0.0) else None
        case ast.Call(func=function, args=[inner]) if name_of(function) in ("any", "all", "bool"):
            return _outcome(inner, loss)
        case ast.Call(func=ast.Attribute(value=inner, attr="any" | "all" | "item"), args=[]):
            return _outcome(inner, loss)
    return None


def _leaves(statement: ast.stmt, *, is_loop: bool) -> bool:
    """In a function that the loop calls, a `return` or an error may end only this step."""
    if is_loop and isinstance(statement, (ast.Break, ast.Return, ast.Raise)):
        return True
    is_simple = isinstance(statement, (ast.Raise, ast.Expr))
    return is_simple and not names_in(statement).isdisjoint({"SystemExit", "exit", "quit"})
