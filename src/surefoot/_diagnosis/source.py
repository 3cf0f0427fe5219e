"""Reads the source of a running frame: the statement that it is at, and the values that the statement names."""

import ast
import inspect
import linecache
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot._replay.quiet import warnings_ignored

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
UNKNOWN: Any = object()
# These tell nothing of a tensor's values.
_METADATA = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "requires_grad", "len", "isinstance", "type"}


class Statement:
    """What a frame is running. Without its source, it has no `node` and reads nothing."""

    def __init__(self, frame: FrameType, line: int | None) -> None:
        self.frame, self.filename, self.line = frame, frame.f_code.co_filename, line or 0

    @cached_property
    def path(self) -> list[ast.AST]:
        return path_to(source_of(self.filename), self.line)

    @property
    def node(self) -> ast.AST | None:
        return self.path[-1] if len(self.path) > 1 else None

    @cached_property
    def variables(self) -> dict[str, Any]:
        return {**self.frame.f_globals, **self.frame.f_locals}

    def conditions(self) -> Iterator[tuple[ast.expr, bool]]:
        """Yield the tests that have led here, innermost first, each with its outcome."""
        for outer, inner in reversed(list(zip(self.path, self.path[1:], strict=False))):
            if isinstance(outer, ast.If):
                yield outer.test, inner in outer.body

    def reads(self, node: ast.AST) -> Iterator[tuple[ast.expr, Any]]:
        """Yield the variables, attributes and items whose values an expression or a statement's head uses."""
        if isinstance(node, ast.expr) and (value := self.lookup(node)) is not UNKNOWN and not callable(value):
            if isinstance(getattr(node, "ctx", None), ast.Load):
                yield node, value
        elif name_of(node.func if isinstance(node, ast.Call) else node) not in _METADATA:
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, (ast.stmt, ast.ExceptHandler)):
                    yield from self.reads(child)

    def lookup(self, node: ast.AST) -> Any:
        """Return the value of a name, an attribute or an item, or `UNKNOWN` if that would run the program's code."""
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self.variables.get(name, UNKNOWN)
            case ast.Attribute(value=owner, attr=name):
                return _attribute(self.lookup(owner), name)
            case ast.Subscript(value=owner, slice=key):
                return _item(self.lookup(owner), self.lookup(key))
        return UNKNOWN

    def assignment(self, name: str, before: int) -> ast.Assign | ast.AugAssign | ast.AnnAssign | None:
        """Return the function's last assignment to a variable above a line."""
        found = [
            node
            for node in in_scope(self.path[0])
            if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign))
            and node.lineno < before
            and any(
                name in names_in(each) for each in (node.targets if isinstance(node, ast.Assign) else [node.target])
            )
        ]
        return max(found, key=lambda node: node.lineno, default=None)


def _attribute(owner: Any, name: str) -> Any:
    if owner is UNKNOWN or (isinstance(owner, (Tensor, np.ndarray)) and name != "grad"):
        return UNKNOWN
    found = inspect.getattr_static(owner, name, UNKNOWN)
    is_field = inspect.ismemberdescriptor(found) or isinstance(owner, (tuple, Tensor))
    if is_field or (found is UNKNOWN and isinstance(owner, nn.Module)):
        return getattr(owner, name, UNKNOWN)
    return UNKNOWN if hasattr(type(found), "__get__") and not inspect.isfunction(found) else found


def _item(owner: Any, key: Any) -> Any:
    with suppress(LookupError):
        if isinstance(owner, dict) and isinstance(key, (str, int)):
            return dict.get(owner, key, UNKNOWN)
        if type(owner) in (list, tuple) and isinstance(key, int):
            return owner[key]
        is_mask = isinstance(key, (Tensor, np.ndarray)) and key.dtype in (torch.bool, bool)
        if is_mask and type(owner) is type(key):
            return owner[key]
    return UNKNOWN


def source_of(filename: str) -> str:
    return "".join(linecache.getlines(filename))


@lru_cache(maxsize=8)
def parsed(source: str) -> ast.Module:
    try:
        with warnings_ignored():  # Python has given them already
            return ast.parse(source)
    except (SyntaxError, ValueError):  # the file has been edited
        return ast.Module([], [])


@lru_cache(maxsize=256)
def path_to(source: str, line: int) -> list[ast.AST]:
    """Return the function or the module that holds a line, and then its statements that do, outermost first."""
    path: list[ast.AST] = [parsed(source)]
    while inner := [each for each in _statements_in(path[-1]) if each.lineno <= line <= (each.end_lineno or 0)]:
        path = [path[-1], inner[-1]] if isinstance(path[-1], FUNCTIONS) else [*path, inner[-1]]
    return path


def _statements_in(node: ast.AST) -> list[ast.stmt | ast.ExceptHandler]:
    children = [*ast.iter_child_nodes(node), *(each for case in getattr(node, "cases", ()) for each in case.body)]
    return [child for child in children if isinstance(child, (ast.stmt, ast.ExceptHandler))]


def in_scope(node: ast.AST) -> Iterator[ast.stmt | ast.ExceptHandler]:
    """Yield the statements inside another, but not those of the functions that it defines."""
    for child in _statements_in(node):
        yield child
        if not isinstance(child, FUNCTIONS):
            yield from in_scope(child)


def name_of(node: ast.AST) -> str | None:
    """Return a variable's name, or the last part of a dotted one."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def names_in(tree: ast.AST) -> set[str]:
    return set(filter(None, map(name_of, ast.walk(tree))))
