"""The tensors that an autograd graph has saved for its backward pass, and its first gradients."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

_PREFIX = "_raw_saved_"


def saved_near(root: Tensor) -> Iterator[Tensor]:
    """Yield them from the root on, but for those that a hook would have to compute or fetch."""
    for slot in _slots(root):
        if getattr(slot, "unpack_hook", True) is None and isinstance(tensor := getattr(slot, "data", None), Tensor):
            yield tensor


def gradients_near(root: Tensor, is_wanted: Callable[[list[int]], bool], count: int) -> list[Tensor]:
    """Return the gradients of the last few results whose shape is wanted. Only torch's own derivatives run."""
    nodes: list[Any] = [root.grad_fn] if root.grad_fn else []
    edges: list[GradientEdge] = []
    for node in islice(nodes, 4 * count):
        if isinstance(node, BackwardCFunction):
            break
        for following, number in node.next_functions:
            if following and not hasattr(following, "variable") and following not in nodes and len(edges) < count:
                nodes.append(following)
                edges += [GradientEdge(following, number)] * is_wanted(following._input_metadata[number].shape)
    return list(torch.autograd.grad(root, edges, retain_graph=True)) if edges else []


def release(root: Tensor) -> None:
    """Free them, as a backward pass would."""
    for slot in _slots(root):
        with suppress(RuntimeError):  # it holds no tensor, or has hooks already
            slot.register_hooks(lambda _: None, _refuse)


def _refuse(_: object) -> NoReturn:
    raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")


def _slots(root: Tensor) -> Iterator[Any]:
    nodes: list[Any] = [root.grad_fn] if root.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
        for name in _slot_names(node.__class__):
            with suppress(RuntimeError):  # an earlier backward pass has freed it
                slots = getattr(node, name)
                yield from filter(None, slots if isinstance(slots, tuple) else [slots])


@cache
def _slot_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_PREFIX)]
