"""Undoes what a replay does to Python objects: to attributes, containers, arrays and random number generators."""

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from surefoot._compat.hooks import names_in, other_threads_may_draw, package_of

#: Their objects own files, threads or communicators, or know the whole program.
_CLOSED = {"surefoot", "torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "deepspeed"}
_CLOSED |= {"tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX", "datasets", *sys.stdlib_module_names}
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# Enough for a tracker in a helper in a hook's closure, and too little to wander through a data set.
_MAX_DEPTH, _MAX_ITEMS_FOLLOWED, _MAX_ARRAY_BYTES = 4, 4096, 2**20


@contextmanager
def objects_kept(owners: Iterable[object], code: Iterable[object] = ()) -> Iterator[None]:
    """Undo changes to the owners' attributes, and to all that those hold, such as what their hooks can reach.

    Of what `code` names, only deques and generators are put back. The rest may belong to the loop, which counts on it.
    """
    with ExitStack() as undo:
        seen: dict[int, object] = {}
        pending: deque[tuple[object, int]] = deque((vars(owner), 0) for owner in owners)
        for function in () if other_threads_may_draw() else code:
            named = [_contents(cell) for cell in _cells(function)] + list(_globals(function).values())
            pending += ((value, 1) for value in named if isinstance(value, (deque, *_GENERATORS)))
        while pending:
            value, depth = pending.popleft()
            if type(value) not in _PLAIN and id(value) not in seen and depth <= _MAX_DEPTH:
                seen[id(value)] = value
                if restore := _saved(value):
                    undo.callback(restore)
                parts, is_container = _parts(value), isinstance(value, (dict, list, tuple, set, deque))
                if not is_container or len(parts) <= _MAX_ITEMS_FOLLOWED:
                    pending += ((part, depth + (not is_container)) for part in parts)
        yield


def _saved(value: Any) -> Callable[[], object] | None:
    """Return what puts back the state that a value has itself."""
    if isinstance(value, (dict, list, set, deque)):
        return partial(_refill, value, dict(value) if isinstance(value, dict) else list(value))
    if isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
        return partial(np.copyto, value, value.copy())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState) and value is not getattr(np.random.seed, "__self__", None):
        return partial(value.set_state, value.get_state(legacy=False))
    if type(value) is random.Random and value is not getattr(random.seed, "__self__", None):
        return partial(value.setstate, value.getstate())
    if isinstance(value, CellType) and (contents := _contents(value)) is not None:
        return partial(setattr, value, "cell_contents", contents)
    if isinstance(value, FunctionType):
        return partial(value.__globals__.update, _globals(value))
    if slots := _slots(value):
        return lambda: list(map(partial(object.__setattr__, value), slots, slots.values()))
    return None


def _refill(container: Any, saved: Any) -> None:
    now, then = ([*each, *each.values()] if isinstance(each, dict) else each for each in (container, saved))
    if len(now) != len(then) or not all(map(operator.is_, now, then)):  # an unchanged one may be read-only
        container.clear()
        if isinstance(container, dict):
            for key, item in saved.items():  # a Counter's `update` would add
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(saved)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, (dict, list, tuple, set, deque)):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, FunctionType):
        return [*_cells(value), *_globals(value).values(), value.__defaults__]
    if isinstance(value, CellType):
        return [_contents(value)]
    if isinstance(value, (MethodType, BuiltinMethodType)):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    return [getattr(value, "__dict__", None), *_slots(value).values()] if _is_open(value) else []


def _is_open(value: Any) -> bool:
    kinds = [kind for kind in type(value).__mro__ if package_of(kind) not in ("builtins", "abc", "typing")]
    if isinstance(value, (type, np.ndarray)) or any(kind.__name__ == "Trainer" for kind in kinds):
        return False
    return isinstance(value, SimpleNamespace) or (bool(kinds) and _CLOSED.isdisjoint(map(package_of, kinds)))


def _slots(value: Any) -> dict[str, Any]:
    names = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(value, name) for name in names if hasattr(value, name)} if names and _is_open(value) else {}


def _cells(function: Any) -> tuple[CellType, ...]:
    return () if package_of(function) in _CLOSED else getattr(function, "__closure__", None) or ()


def _globals(function: Any) -> dict[str, Any]:
    if not isinstance(function, FunctionType) or package_of(function) in _CLOSED:
        return {}
    return {name: function.__globals__[name] for name in names_in(function.__code__) & function.__globals__.keys()}


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # its variable has no value yet
        return cell.cell_contents
