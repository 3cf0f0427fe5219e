"""Whether a number that a line divides by is the size of the batch. Only its source shows that."""

import ast
import enum
from functools import lru_cache
from types import CodeType

from surefoot._diagnosis.source import parsed, source_of


class Divisor(enum.Enum):
    OTHER = enum.auto()
    #: A length, such as `len(x)` or `x.size(0)`.
    SAMPLES = enum.auto()
    #: A number of elements, or a product with a length in it.
    MULTIPLE = enum.auto()


@lru_cache(maxsize=256)
def divisors_on(code: CodeType, line: int) -> list[Divisor]:
    """Return what each `/` that spans a line divides by, in the order in which they run."""
    nodes = list(ast.walk(parsed(source_of(code.co_filename))))
    assigned: dict[str, ast.expr] = {}
    for node in sorted((each for each in nodes if isinstance(each, ast.Assign)), key=lambda each: each.lineno):
        if code.co_firstlineno <= node.lineno < line:
            assigned |= _assignments(node.targets[0], node.value)
    divisions = [each for each in nodes if isinstance(each, (ast.BinOp, ast.AugAssign)) and type(each.op) is ast.Div]
    operands = [
        each.right if isinstance(each, ast.BinOp) else each.value
        for each in divisions
        if each.lineno <= line <= (each.end_lineno or 0)
    ]
    operands.sort(key=lambda each: (each.end_lineno, each.end_col_offset, -each.col_offset))
    return [_kind(operand, assigned) for operand in operands]


def _assignments(target: ast.expr, value: ast.expr) -> dict[str, ast.expr]:
    if isinstance(target, ast.Tuple):
        items = [ast.Subscript(value, ast.Constant(place)) for place in range(len(target.elts))]
        pairs = zip(target.elts, value.elts if isinstance(value, ast.Tuple) else items, strict=False)
        return {name: item for pair in pairs for name, item in _assignments(*pair).items()}
    return {target.id: value} if isinstance(target, ast.Name) else {}


def _kind(node: ast.expr, assigned: dict[str, ast.expr]) -> Divisor:
    match node:
        case ast.Name(id=name) if name in assigned:
            return _kind(assigned[name], {key: value for key, value in assigned.items() if key != name})
        case ast.Call(func=ast.Name(id="float" | "int"), args=[inner]):
            return _kind(inner, assigned)
        case (
            ast.Call(func=ast.Name(id="len")) | ast.Call(func=ast.Attribute(attr="size"), args=[ast.Constant(value=0)])
        ):
            return Divisor.SAMPLES
        case ast.Subscript(
            value=ast.Attribute(attr="shape") | ast.Call(func=ast.Attribute(attr="size")), slice=ast.Constant(value=0)
        ):
            return Divisor.SAMPLES
        case ast.Call(func=ast.Attribute(attr="numel" | "nelement")):
            return Divisor.MULTIPLE
        case ast.BinOp(op=ast.Mult()) if {_kind(node.left, assigned), _kind(node.right, assigned)} != {Divisor.OTHER}:
            return Divisor.MULTIPLE
    return Divisor.OTHER
