"""Finds the values over which an error was raised. A NaN or an infinity that is only nearby is none of them.

There are two kinds of evidence. The error's type or message says that a value was rejected, or the error comes from an
`assert`, a `raise` or an exit whose test has another outcome on finite values.
"""

import ast
import copy
import dis
import math
import re
import traceback
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot._compat.dispatch import is_dense
from surefoot._diagnosis.source import Statement, name_of, names_in
from surefoot._failures import ignoring_failures
from surefoot._replay.kernel_checks import PROBABILITY
from surefoot._tensors.scan import has_nan, is_finite

_NAMES_A_BAD_VALUE = re.compile(
    rf"\b(nans?|infs?|infinity|(in|non)?finite)\b|invalid numeric entries|{PROBABILITY}", re.IGNORECASE
)
# A cast makes the smallest integer out of a NaN, or the largest.
_NAMES_A_CAST_NAN = re.compile(r"\b922337203685477\d{4}\b|-214748\d{4}\b")
_MAY_BE_AN_INDEX = re.compile(r"out of (range|bounds)|non-negative")
# Finite values can cause these too.
_MAY_BE_A_VALUE = re.compile(r"LinAlgError|NotPSD|positive.definite|infeasible|p_in >= 0|std >= 0|Poisson rate")
# These are about a name or a type, even if that is `np.Inf`.
_NEVER_A_VALUE = (NameError, AttributeError, TypeError, KeyError, ImportError, OSError, SyntaxError)
# A test that calls nothing else changes nothing when it is run again.
_PURE = re.compile(
    r"is(nan|inf|finite|posinf|neginf|close|instance)|all|any|item|tolist|numpy|detach|cpu|to|(as_)?tensor|(as)?array"
    r"|float|int|bool|double|len|values|items|abs|sum|mean|std|norm|a?m(in|ax)|allclose|equal|eq|ne|[lg][te]|stack"
    r"|logical_(and|or|not)|size|dim|numel|(ones|zeros)_like"
)
_STAND_INS, _MAX_ITEMS, _MAX_SUSPECTS = (0.5, 1e4, -1e4, 0.0), 256, 16


class Suspect(NamedTuple):
    """A tensor, an array or a number that is not finite, with its name in the source."""

    name: str
    value: Any
    filename: str

    @property
    def has_nan(self) -> bool:
        return has_nan(self.value) if isinstance(self.value, Tensor) else bool(np.isnan(self.value).any())

    def __str__(self) -> str:
        if _is_scalar(self.value):
            return f"{self.name} is {'NaN' if self.has_nan else 'infinite'}"
        return f"{self.name} holds {'NaN' if self.has_nan else 'infinity'}"


def names_a_bad_value(error: BaseException) -> bool:
    """Return whether an error's message says that a value was not finite, or was no probability."""
    return not isinstance(error, _NEVER_A_VALUE) and bool(_NAMES_A_BAD_VALUE.search(str(error)))


def may_reject_a_value(error: BaseException) -> bool:
    """Return whether an error is of a kind that a NaN in an operation's arguments gives."""
    return names_a_bad_value(error) or bool(_MAY_BE_A_VALUE.search(f"{type(error).__name__} {error}"))


def statements_of(error: BaseException, *, with_callers: bool) -> list[Statement]:
    """Return what the frames of an error's traceback were running, innermost first, but for surefoot's own."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    if with_callers and frames and (caller := frames[-1][0].f_back):
        frames += traceback.walk_stack(caller)
    return [Statement(*each) for each in frames if not each[0].f_globals.get("__name__", "").startswith("surefoot.")]


def suspects_of(error: BaseException, *, with_callers: bool) -> list[Suspect] | None:
    """Return the values that have caused an error, and then those from which they were computed.

    Return None unless a bad value is known to be the cause, and an empty list if it has no name. In a replay, the
    callers and the error that is being handled belong to the live run, and are left out.
    """
    # After an error of the device, such as running out of memory, neither a scan nor a replay is safe.
    if isinstance(error, (torch.OutOfMemoryError, StopIteration)) or "CUDA" in str(error):
        return None
    stack, is_deliberate = statements_of(error, with_callers=with_callers), _is_deliberate(error)
    is_certain = names_a_bad_value(error) or bool(_NAMES_A_CAST_NAN.search(str(error)))
    found: Iterator[Suspect] | None = None
    if is_deliberate and (decided := _deciding_test(stack)):
        found = _behind(stack[decided[0] :], decided[1])
    elif is_certain or may_reject_a_value(error) or _has_cast_nan(error, stack):
        found = _read_by(stack, is_deliberate=is_deliberate and is_certain)
    if suspects := list({id(each.value): each for each in reversed([*islice(found or (), _MAX_SUSPECTS)])}.values()):
        return suspects[::-1]
    handled = error.__cause__ or (error.__context__ if with_callers else None)
    if is_deliberate and handled and (earlier := suspects_of(handled, with_callers=with_callers)) is not None:
        return earlier
    return [] if is_certain else None


def _is_deliberate(error: BaseException) -> bool:
    """Return whether it comes from `raise`, `assert` or an exit, and not from an operation that failed."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None or isinstance(error, SystemExit):
        return entry is not None
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"


def _has_cast_nan(error: BaseException, stack: list[Statement]) -> bool:
    if not (_MAY_BE_AN_INDEX.search(str(error)) and stack and stack[0].node):
        return False
    return any(_is_cast_nan(leaf) for _, value in stack[0].reads(stack[0].node) for leaf in _leaves(value))


def _read_by(stack: list[Statement], *, is_deliberate: bool) -> Iterator[Suspect]:
    """Yield what is behind the innermost statement that uses a bad value."""
    for depth, statement in enumerate(stack):
        nodes: list[ast.AST] = [statement.node] if statement.node else []
        if is_deliberate and not depth:  # the latest variable is the likeliest one to have been checked
            nodes += [test for test, _ in statement.conditions()]
            if statement.frame.f_locals is not statement.frame.f_globals:
                nodes += [ast.Name(name, ast.Load()) for name in reversed(list(statement.frame.f_locals))]
        for node in nodes:
            if first := next(suspects := _behind(stack[depth:], node), None):
                yield from (first, *islice(suspects, _MAX_SUSPECTS))
                return


def _behind(stack: list[Statement], node: ast.AST) -> Iterator[Suspect]:
    """Yield the bad values that a node reads, and follow them back through assignments and calls."""
    pending, seen = [(0, node, stack[0].line)], set()
    for depth, reader, line in pending:
        statement = stack[depth]
        for read, value in statement.reads(reader):
            bad = [leaf for leaf in _leaves(value) if _is_bad(leaf)]
            if bad:  # of many terms, one that is trained
                leaf = max(bad, key=lambda leaf: getattr(leaf, "requires_grad", False))
                yield Suspect(ast.unparse(read), leaf, statement.filename)
            for name in sorted(names_in(read)) if bad or any(map(_is_cast_nan, _leaves(value))) else ():
                if (assignment := statement.assignment(name, line)) and assignment.value:
                    earlier: tuple[int, ast.AST, int] = depth, assignment.value, assignment.lineno
                elif name in statement.frame.f_code.co_varnames and stack[depth + 1 :] and stack[depth + 1].node:
                    earlier = depth + 1, stack[depth + 1].path[-1], stack[depth + 1].line
                else:
                    continue
                pending += [earlier] * (earlier not in seen)
                seen.add(earlier)


def _deciding_test(stack: list[Statement]) -> tuple[int, ast.expr] | None:
    """Return the test that has led to the error because of a bad value, with the depth of its frame.

    Further out than the last test, only a bad number counts. A tensor may be tested for NaN in order to mask it.
    """
    is_last = True
    for depth, statement in enumerate(stack):
        asserted = [(statement.node.test, False)] if isinstance(statement.node, ast.Assert) and not depth else []
        for written, outcome in (*asserted, *statement.conditions()):
            for test in _spelled_out(statement, written):
                if bad := {read: value for read, value in statement.reads(test) if any(map(_is_bad, _leaves(value)))}:
                    are_numbers = all(_is_scalar(leaf) for value in bad.values() for leaf in _leaves(value))
                    is_decided = _is_decided_by(statement, test, outcome, bad) if is_last or are_numbers else False
                    if is_decided or (is_decided is None and is_last and are_numbers):
                        return depth, test
                    break
            is_last = False
    return None


def _spelled_out(statement: Statement, test: ast.expr) -> Iterator[ast.expr]:
    """Yield a test, and then the same with its flags replaced by the expressions that were assigned to them."""
    for _ in range(3):
        yield test
        flags = {}
        for read, value in statement.reads(test):
            is_flag = _is_scalar(value) or getattr(value, "dtype", None) in (torch.bool, bool)
            if is_flag and isinstance(read, ast.Name):
                match statement.assignment(read.id, statement.line):
                    case ast.Assign(targets=[ast.Name()], value=expression):
                        flags[read] = expression
        if not flags:
            return
        test = _replaced(test, flags)


def _is_decided_by(statement: Statement, test: ast.expr, outcome: bool, bad: dict[ast.expr, Any]) -> bool | None:
    """Return whether finite values in place of the bad ones change a test's outcome; None if it cannot run again."""
    calls = [node for node in ast.walk(test) if isinstance(node, ast.Call)]
    if not all(_PURE.fullmatch(name_of(call.func) or "") for call in calls):
        return None
    names = {read: f"_bad_{index}" for index, read in enumerate(bad)}
    tree = ast.Expression(_replaced(test, {read: ast.Name(name, ast.Load()) for read, name in names.items()}))

    def run(stand_in: float | None) -> bool:
        values = {name: _with_stand_in(bad[read], stand_in) for read, name in names.items()}
        return bool(eval(ast.unparse(tree), statement.variables | values))

    with ignoring_failures(), np.errstate(all="ignore"):
        return run(None) is outcome and any(run(stand_in) is not outcome for stand_in in _STAND_INS)
    return None


def _replaced(tree: ast.expr, replacements: dict[Any, Any]) -> ast.expr:
    return copy.deepcopy(tree, {id(node): other for node, other in replacements.items()})


def _with_stand_in(value: Any, stand_in: float | None) -> Any:
    """An infinity in a tensor may be a mask or a bound, so it stays as large as a finite value can be."""
    if isinstance(value, dict):
        return {key: _with_stand_in(item, stand_in) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_with_stand_in(item, stand_in) for item in value]
    value = value.detach() if isinstance(value, Tensor) else value
    if stand_in is None or not _is_bad(value):
        return value
    infinity = stand_in if _is_scalar(value) else None
    if isinstance(value, Tensor):
        return value.nan_to_num(stand_in, infinity, infinity)
    return np.nan_to_num(value, nan=stand_in, posinf=infinity, neginf=infinity)


def _leaves(value: Any, depth: int = 2) -> list[Any]:
    if depth and isinstance(value, (dict, list, tuple)):
        items = reversed(value.values() if isinstance(value, dict) else value)
        return [leaf for item in [*islice(items, _MAX_ITEMS)][::-1] for leaf in _leaves(item, depth - 1)]
    is_numeric = is_dense(value) if isinstance(value, Tensor) else isinstance(value, (float, np.ndarray, np.number))
    return [value] if is_numeric else []


def _is_scalar(value: Any) -> bool:
    if isinstance(value, (Tensor, np.ndarray)):
        return math.prod(value.shape) == 1
    return isinstance(value, (int, float, np.generic))


def _is_bad(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return not is_finite(leaf)
    is_float = isinstance(leaf, (float, np.floating)) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f")
    return is_float and not np.isfinite(leaf).all()


def _is_cast_nan(leaf: Any) -> bool:
    if not isinstance(leaf, Tensor) or leaf.dtype not in (torch.int32, torch.int64):
        return False
    limit = torch.iinfo(leaf.dtype).max - 2**20
    return bool(((leaf < -limit) | (leaf > limit)).any())
