"""The tensors that an autograd graph has saved for its backward pass."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from torch import Tensor

_PREFIX = "_raw_saved_"


def saved_near(root: Tensor) -> Iterator[Tensor]:
    """Yield them from the root on, but for those that a hook would have to compute or fetch."""
    for slot in _slots(root):
        if getattr(slot, "unpack_hook", True) is None and isinstance(tensor := getattr(slot, "data", None), Tensor):
            yield tensor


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
