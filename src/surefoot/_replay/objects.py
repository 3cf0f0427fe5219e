"""Undoes what a replay does to Python objects: to attributes, containers, arrays and random number generators."""

import io
import operator
import random
import sys
from argparse import Namespace
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from surefoot._compat.hooks import names_in, other_threads_may_draw, package_of
from surefoot._tensors.trees import slot_names

#: Their objects own files, threads or communicators, or know the whole program.
CLOSED = {"surefoot", "torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "deepspeed"}
CLOSED |= {"tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX", "datasets", *sys.stdlib_module_names}
PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# Enough for a tracker in a helper in a hook's closure, and too little to wander through a data set.
_MAX_DEPTH, _MAX_OBJECTS, _MAX_ARRAY_BYTES = 4, 4096, 2**20
_OBJECTS_PER_OWNER = 32
_UNSET = object()
_CONTAINERS = (OrderedDict, dict, list, set, deque)
NAMESPACES = (SimpleNamespace, Namespace, UserDict, UserList, ChainMap)
_NEUTRAL_BASES = ("builtins", "abc", "typing", "collections")


@contextmanager
def objects_kept(owners: Iterable[object], code: Iterable[object] = ()) -> Iterator[None]:
    """Undo changes to the owners' attributes, and to all that those hold, such as what their hooks can reach.

    Of what `code` names, only deques and generators are put back. The rest may belong to the loop, which counts on it.
    Beside another thread, whose writes would be lost too, only the attributes and their dicts, lists and sets are.
    """
    with ExitStack() as undo:
        seen: dict[int, object] = {}
        pending: deque[tuple[object, int]] = deque((vars(owner), 0) for owner in owners)
        is_alone, limit = not other_threads_may_draw(), _MAX_OBJECTS + _OBJECTS_PER_OWNER * len(pending)
        for function in code if is_alone else ():
            named = [_contents(cell) for cell in _cells(function)] + list(_globals(function).values())
            pending += ((value, 1) for value in named if isinstance(value, (deque, *_GENERATORS)))
        while pending and len(seen) < limit:
            value, depth = pending.popleft()
            if type(value) in PLAIN or id(value) in seen or depth > _MAX_DEPTH:
                continue
            if is_alone or isinstance(value, (dict, list, set)):
                seen[id(value)] = value
                if restore := _saved(value):
                    undo.callback(restore)
                parts, is_container = _parts(value), isinstance(value, (tuple, *_CONTAINERS))
                if len(parts) <= _MAX_OBJECTS:
                    pending += ((part, depth + (not is_container)) for part in parts)
        yield


def _saved(value: Any) -> Callable[[], object] | None:
    """Return what puts back the state that a value has itself."""
    if isinstance(value, _CONTAINERS):
        return partial(_refill, value, _items(value))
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


def _base(container: Any) -> Any:
    """A subclass's own methods may do more than store an item."""
    return next(kind for kind in (*_CONTAINERS, tuple) if isinstance(container, kind))


def _items(container: Any) -> list[Any]:
    """For a dict, keys and values take turns."""
    base = _base(container)
    return list(chain.from_iterable(base.items(container)) if isinstance(container, dict) else base.__iter__(container))


def _refill(container: Any, saved: list[Any]) -> None:
    base, now = _base(container), _items(container)
    if len(now) != len(saved) or not all(map(operator.is_, now, saved)):
        base.clear(container)
        if isinstance(container, dict):
            for key, item in zip(saved[::2], saved[1::2], strict=True):
                base.__setitem__(container, key, item)
        else:
            (base.update if base is set else base.extend)(container, saved)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, (tuple, *_CONTAINERS)):
        return _items(value) + ([] if type(value) in _CONTAINERS else _attributes(value))
    if isinstance(value, FunctionType):
        return [*_cells(value), *_globals(value).values(), value.__defaults__]
    if isinstance(value, CellType):
        return [_contents(value)]
    if isinstance(value, (MethodType, BuiltinMethodType)):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    return _attributes(value)


def _attributes(value: Any) -> list[Any]:
    if not _is_open(value):
        return []
    table, slots = own_attribute(value, "__dict__", {}), _slots(value).values()
    # One that has gone on to another file must not get its closed one back.
    return [] if any(isinstance(each, io.IOBase) for each in table.values()) else [table, *slots]


def _is_open(value: Any) -> bool:
    kinds = [kind for kind in type(value).__mro__ if package_of(kind) not in _NEUTRAL_BASES]
    if isinstance(value, (type, np.ndarray)) or any(kind.__name__ == "Trainer" for kind in kinds):
        return False
    return isinstance(value, NAMESPACES) or (bool(kinds) and CLOSED.isdisjoint(map(package_of, kinds)))


def _slots(value: Any) -> dict[str, Any]:
    names = slot_names(type(value))
    slots = {name: own_attribute(value, name, _UNSET) for name in names} if names and _is_open(value) else {}
    return {name: item for name, item in slots.items() if item is not _UNSET}


def own_attribute(value: Any, name: str, default: Any) -> Any:
    """Unlike `getattr`, this never calls a `__getattr__`."""
    with suppress(AttributeError, ValueError):  # a cell may be empty
        return object.__getattribute__(value, name)
    return default


def _cells(function: Any) -> tuple[CellType, ...]:
    return () if package_of(function) in CLOSED else getattr(function, "__closure__", None) or ()


def _globals(function: Any) -> dict[str, Any]:
    if not isinstance(function, FunctionType) or package_of(function) in CLOSED:
        return {}
    return {name: function.__globals__[name] for name in names_in(function.__code__) & function.__globals__.keys()}


def _contents(cell: CellType) -> Any:
    return own_attribute(cell, "cell_contents", None)
