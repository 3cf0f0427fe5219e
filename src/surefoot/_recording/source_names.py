"""Finds in the source how a recorded call's argument was written. A frame's locals are never read."""

import ast
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from torch import nn

from surefoot._diagnosis.source import parsed, source_of
from surefoot._recording.calls import Call, Value, name_of
from surefoot._recording.frames import is_users
from surefoot._tensors.trees import children

_LONGEST = 60
_MOVES = ("to", "cuda", "cpu", "float", "long", "contiguous")
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.MatMult: "matmul"}

#: An expression, and the argument that it gave.
_Operand = tuple[ast.expr, Any]


def written_as(value: Value, call: Call) -> str | None:
    """Return the expression that gave a call this value, such as 'batch["y"]', or None if there is any doubt."""
    if not call.stack:
        return None
    (code, lineno), name = call.stack[-1], name_of(call.function)
    # A function that is written in Python has frames of its own. Any others belong to a function that called it.
    is_direct = len(call.stack) == 1 or call.stack[-2][0].co_name in (name, "wrapped")
    if not (is_direct and is_users(code.co_filename)):
        return None
    source = source_of(code.co_filename)
    nodes = [node for node in _operations(source) if node.lineno <= lineno <= (node.end_lineno or 0)]
    if hasattr(code, "co_positions"):
        _, last_line, start, end = next(islice(code.co_positions(), call.stack.offset // 2, None))
        nodes = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (last_line, end)]
        nodes = [node for node in nodes if node.col_offset == start] or nodes
    elif not isinstance(call.function, nn.Module):  # Python 3.10 knows only the line
        nodes = [node for node in nodes if _name(node) == name.strip("_")]
    readings = [operands for node in nodes if (operands := _operands(node, call))]
    texts = (text for each in readings[:1] for operand in each for text in _texts(*operand, value, source))
    text = next(texts, None) if len(readings) == 1 else None
    return text if text and len(text) <= _LONGEST else None


@lru_cache(maxsize=4)
def _operations(source: str) -> list[ast.expr | ast.stmt]:
    kinds = ast.Call, ast.BinOp, ast.AugAssign, ast.Subscript
    return [node for node in ast.walk(parsed(source)) if isinstance(node, kinds)]


def _name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", getattr(node.func, "id", "")).strip("_")
    return _OPERATORS.get(type(node.op)) if isinstance(node, (ast.BinOp, ast.AugAssign)) else "getitem"


def _operands(node: ast.AST, call: Call) -> list[_Operand]:
    """Pair a node's expressions with the call's arguments. Return none if they do not fit."""
    if isinstance(node, ast.Subscript):
        return [(node.value, call.args[0])] if name_of(call.function) == "__getitem__" else []
    if isinstance(node, (ast.BinOp, ast.AugAssign)):
        sides = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.target, node.value]
        sides = [side for side in sides if not isinstance(side, ast.Constant)]
        tensors = [arg for arg in call.args if not isinstance(arg, (int, float))]  # `2 * x` is given x first
        is_operator = len(sides) == len(tensors) and not isinstance(call.function, nn.Module)
        return list(zip(sides, tensors, strict=True)) if is_operator else []
    assert isinstance(node, ast.Call)
    positional = list(node.args)
    if "Tensor" in getattr(call.function, "__qualname__", "") and isinstance(node.func, ast.Attribute):
        positional.insert(0, node.func.value)
    if len(positional) != len(call.args) or any(isinstance(each, ast.Starred) for each in positional):
        return []
    named = [(each.value, call.kwargs[each.arg]) for each in node.keywords if each.arg and each.arg in call.kwargs]
    return [*zip(positional, call.args, strict=True), *named]


def _texts(node: ast.expr, argument: Any, value: Value, source: str) -> Iterator[str]:
    """Yield the text for each place in an argument that holds the value."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MOVES:
        yield from _texts(node.func.value, argument, value, source)
    elif (
        isinstance(node, (ast.Tuple, ast.List)) and type(argument) in (tuple, list) and len(node.elts) == len(argument)
    ):
        for pair in zip(node.elts, argument, strict=True):
            yield from _texts(*pair, value, source)
    else:
        text = " ".join((ast.get_source_segment(source, node) or "").split())
        yield from (text + suffix for suffix in _places(argument, value))


def _places(argument: Any, value: Value) -> Iterator[str]:
    if argument is value:
        yield ""
    for key, child in children(argument) or ():
        is_field = isinstance(key, str) and not hasattr(argument, "keys")
        step = f".{key}" if is_field else f'["{key}"]' if isinstance(key, str) else f"[{key}]"
        yield from (step + rest for rest in _places(child, value))
