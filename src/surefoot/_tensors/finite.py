"""The public finite checks."""

import cmath
import io
import numbers
from collections.abc import Iterator, Set, ValuesView
from decimal import Decimal
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot._errors import NonFiniteError
from surefoot._records import TensorSummary
from surefoot._records.text import printable
from surefoot._tensors.layouts import PLAIN_TYPES
from surefoot._tensors.scan import all_tensors_finite, is_finite
from surefoot._tensors.summaries import first_bad, summarize
from surefoot._tensors.trees import children, join

T = TypeVar("T")

_VALUES = (Tensor, np.ndarray, np.generic, numbers.Number)


def all_finite(tree: object) -> bool:
    """Return whether nothing in the tree is NaN or infinite.

    The tree is a tensor, number, NumPy array, module (its parameters and buffers), optimizer (its state and
    learning rates), or any nesting of containers of these. Other things inside it are passed over, as are
    meta tensors. Of a DTensor, this rank's shard is read. Tensors on accelerators cost one sync in all.
    """
    return _all_finite([value for _, value in _checkable(tree)])


def enforce_finite(tree: T, *, workspace: object = None) -> T:
    """Return the tree, or raise `NonFiniteError` for its first NaN or infinity. See `all_finite`.

    `workspace` is another tree, read only on failure: the message then lists every tensor in it.
    """
    found = _checkable(tree)
    if _all_finite([value for _, value in found]):
        return tree
    path, bad = next((path, value) for path, value in found if not _all_finite([value]))
    tensor = _as_tensor(bad)
    summary = summarize(path, tensor)
    index, value = first_bad(tensor)
    message = f"{printable(path) or 'The value'} is {value}"
    if index:
        message += f" at index {list(index)}. Shape {list(summary.shape)}, {summary.dtype}"
        message += f": {summary.nan:,} NaN, {summary.posinf:,} +inf, {summary.neginf:,} -inf"
    message += "."
    if workspace is not None:
        message += f"\n\n{_table([summarize(name, _as_tensor(v)) for name, v in _checkable(workspace)])}"
    counts = {"nan": summary.nan, "posinf": summary.posinf, "neginf": summary.neginf}
    raise NonFiniteError(message, path=path, index=index, value=value, **counts)


def _checkable(tree: object) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    # Holding each container keeps its id from being reused by a later, temporary one.
    seen: dict[int, object] = {}

    def visit(path: str, node: Any) -> bool:
        if id(node) in seen:
            return True
        pairs = _parts(node)
        if pairs is None:
            if isinstance(node, _VALUES):
                found.append((path, node))
            return isinstance(node, (*_VALUES, str, bytes, range, type(None)))
        seen[id(node)] = node
        for key, child in pairs:
            if type(child) in PLAIN_TYPES:
                found.append((join(path, key), child))
            else:
                visit(join(path, key), child)
        return True

    if not visit("", tree):
        raise TypeError(
            f"cannot look inside a {type(tree).__name__}: "
            "pass tensors, numbers, arrays, modules, optimizers or containers of them"
        )
    return found


def _parts(node: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(node, nn.Module):
        return [*node.named_parameters(), *node.named_buffers()]
    if isinstance(node, Optimizer):
        parameters = [parameter for group in node.param_groups for parameter in group["params"]]
        state = {index: node.state[p] for index, p in enumerate(parameters) if p in node.state}
        return [("state", state), ("param_groups", [{"lr": group.get("lr")} for group in node.param_groups])]
    if isinstance(node, np.ndarray) and node.dtype.names:
        return [(name, node[name]) for name in node.dtype.names]
    if isinstance(node, np.ndarray) and node.dtype == object:
        return list(enumerate(node.flat))
    if isinstance(node, (Iterator, Set, ValuesView)):
        return list(enumerate(node))
    return children(node)


def _all_finite(values: list[Any]) -> bool:
    tensors = [value for value in values if isinstance(value, Tensor)]
    others = [value for value in values if not isinstance(value, Tensor)]
    return all(map(_is_finite_number, others)) and all_tensors_finite(tensors)


def _is_finite_number(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind not in "fc" or not value.size:
            return True
        if type(value) is np.ndarray and value.flags.carray and value.dtype.isnative and value.dtype.char in "efdFD":
            return is_finite(torch.from_numpy(value))
        parts = (value.real, value.imag) if value.dtype.kind == "c" else (value,)
        return all(np.isfinite(np.ma.filled(end, 0)) for part in parts for end in (part.min(), part.max()))
    if isinstance(value, Decimal):
        return value.is_finite()
    return isinstance(value, numbers.Rational) or cmath.isfinite(value)


def _as_tensor(value: Any) -> Tensor:
    """Convert for describing only, since this copies."""
    if isinstance(value, Tensor):
        return value
    array = np.ma.filled(value, 0)
    if array.dtype.char in "efdFD?bhilB" and array.dtype.isnative:
        return torch.from_numpy(array.copy())
    if array.dtype.kind in "fc" or not _is_finite_number(value):
        # Extended precision holds finite values that float64 does not.
        array = np.where(np.isfinite(array), 0, array) if array.dtype.char in "gG" else array
        return torch.from_numpy(array.astype(complex if array.dtype.kind == "c" else float))
    return torch.zeros(array.shape, dtype=torch.bool)


def _table(summaries: list[TensorSummary]) -> str:
    # Importing rich draws from `random`, which would change a healthy run that has been seeded.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("workspace", "shape", "dtype", "values", box=None, pad_edge=False)
    for s in summaries:
        table.add_row(*(Text(printable(cell)) for cell in (s.name, str(list(s.shape)), s.dtype, s.status)))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
