"""Keeps a replay from the iterators that the run has, since an item that was taken cannot be put back.

Each is replaced by a stand-in, wherever it is held. A replay that does not use it notices nothing, and one that does
is refused. Only an iterator over fixed numbers, which nothing else refers to, is read ahead for it.
"""

import gc
import io
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import tee
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from surefoot._compat.hooks import hooks_on, names_in, package_of
from surefoot._replay.objects import CLOSED, NAMESPACES, PLAIN, own_attribute
from surefoot._replay.recorded_step import RecordedStep
from surefoot._replay.side_effects import LIBRARIES
from surefoot._state.modules import parameters_in
from surefoot._tensors.trees import slot_names

#: Ends a replay, given a clause that says why.
Refusal = Callable[[str], NoReturn]

_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)
#: The methods that move a generator, a file or a prefetcher on.
_ADVANCING = frozenset({"__next__", "send", "throw", "close", "read", "readinto", "readline", "readlines", "next"})
# Too little to wander through a data set.
_MAX_ITEMS, _MAX_OBJECTS, _OBJECTS_PER_OWNER = 1024, 4096, 8
#: The key of what is only followed, since it cannot be replaced where it is.
_READ_ONLY = object()
_names_in = lru_cache(maxsize=1024)(names_in)


class _Table(NamedTuple):
    """Some of what an object refers to, and the functions with which to read and replace that."""

    holder: Any
    items: Iterable[tuple[Any, Any]]
    load: Callable[[Any, Any], Any] = object.__getattribute__
    store: Callable[[Any, Any, Any], None] = object.__setattr__


@dataclass
class _Rules:
    refuse: Refusal | None
    is_replaying: Callable[[], bool]
    thread: int | None

    def apply(self) -> bool:
        """Other threads go on as before, but for autograd's own, which Python lists as dummies."""
        current = threading.current_thread()
        is_own = current.ident == self.thread or type(current).__name__ == "_DummyThread"
        return self.thread is not None and is_own and self.is_replaying()


class _StandIn:
    """Takes the place of the one item of `box`, which must be the only reference that the guard has to it."""

    __slots__ = ("_reach",)

    def __init__(self, box: list[Any], rules: _Rules) -> None:
        ahead: list[Iterator[Any]] = []

        def reach(name: str) -> Any:
            if name not in _ADVANCING or not rules.apply():
                return getattr(box[0], name)
            if name == "__next__" and not ahead and (_is_fixed(box) if rules.refuse else _is_native(type(box[0]))):
                box[0], copy = tee(box[0])
                ahead.append(copy)
            if name == "__next__" and ahead:
                return ahead[0].__next__
            if (refuse := rules.refuse) is None:
                return getattr(box[0], name)
            reason = f"the step takes items from an iterator ({type(box[0]).__name__}), which a replay would use up"
            return lambda *args, **kwargs: refuse(reason)

        self._reach = reach

    def __iter__(self) -> "_StandIn":
        return self

    def __next__(self) -> Any:
        return self._reach("__next__")()

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, "_reach")(name)

    def __copy__(self) -> "_StandIn":
        return self


@contextmanager
def iterators_kept(
    model: nn.Module,
    step: RecordedStep,
    refuse: Refusal | None,
    is_replaying: Callable[[], bool] = lambda: True,
) -> Iterator[None]:
    """Call `refuse` before the block takes an item that the run would miss.

    Without it the block has to run: the model's built-in iterators and generators are read ahead, and others are used.
    """
    rules = _Rules(refuse, is_replaying, threading.get_ident())
    with ExitStack() as undo:
        undo.callback(setattr, rules, "thread", None)
        for load, store in _places([model, *step.modules], step.holders if refuse else ()):
            with suppress(LookupError, AttributeError):  # another thread has removed it
                box = [load()]
                if _leads_to_iterator(box[0]):  # a place may have been found twice
                    store(stand_in := _stand_in(box, rules))
                    undo.callback(_give_back, load, store, stand_in, box)
        yield


def reaches_iterator(model: nn.Module, step: RecordedStep) -> bool:
    """Return whether a replay could be refused halfway."""
    return bool(_places([model, *step.modules], step.holders))


def _give_back(load: Callable[[], Any], store: Callable[[Any], None], stand_in: Any, box: list[Any]) -> None:
    with suppress(LookupError, AttributeError, ValueError):
        if load() is stand_in:
            store(box[0])


def _is_iterator(value: Any) -> bool:
    kind = type(value)
    # A proxy has every special method, and a stand-in could not be called or indexed.
    if kind is _StandIn or not hasattr(kind, "__next__") or callable(value) or hasattr(kind, "__getitem__"):
        return False
    return not issubclass(kind, io.IOBase) or (not value.closed and value.readable() and not value.writable())


def _leads_to_iterator(value: Any) -> bool:
    """Return whether a value is an iterator, or holds one that cannot be replaced in it."""
    kind = type(value)
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return len(value) <= _MAX_ITEMS and any(map(_leads_to_iterator, value))
    if kind is partial:
        return _leads_to_iterator((value.func, value.args))
    if kind in _METHODS:
        return getattr(value, "__name__", None) in _ADVANCING and _is_iterator(value.__self__)
    return _is_iterator(value)


def _stand_in(box: list[Any], rules: _Rules) -> Any:
    if not _leads_to_iterator(value := box[0]):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_stand_in([item], rules) for item in value)
    if isinstance(value, partial):
        return partial(_stand_in([value.func], rules), *_stand_in([value.args], rules), **value.keywords)
    if isinstance(value, _METHODS):
        owner = _StandIn([value.__self__], rules)
        return lambda *args, **kwargs: getattr(owner, value.__name__)(*args, **kwargs)
    return _StandIn(box, rules)


def _is_fixed(holder: Any) -> bool:
    """Return whether all that an object refers to gives the same items whenever it is asked, and to nothing else."""
    parts = [holder.__code__, holder.__closure__] if type(holder) is FunctionType else gc.get_referents(holder)
    if type(holder) is FrameType:  # those of Python 3.10 refer to their globals
        parts = [part for part in parts if part is not holder.f_globals and part is not holder.f_builtins]
    uses = Counter(map(id, parts))
    for index in range(len(parts)):
        # The holder and `parts` have one reference for each use, and the call has one.
        is_shared = sys.getrefcount(parts[index]) > 2 * uses[id(parts[index])] + 1
        if is_shared and (isinstance(parts[index], (list, CellType)) or hasattr(type(parts[index]), "__next__")):
            return False
    return len(parts) <= _MAX_ITEMS and all(map(_is_constant, parts))


def _is_constant(part: Any) -> bool:
    kind = type(part)
    if kind in PLAIN or kind is range or (kind is type and package_of(part) in ("builtins", "itertools")):
        return True
    if kind is CodeType:
        return _names_in(part) <= {"range"}
    return (_is_native(kind) or kind in (tuple, list, CellType, FrameType, FunctionType)) and _is_fixed(part)


def _is_native(kind: type) -> bool:
    return package_of(kind) == "itertools" or (package_of(kind) == "builtins" and hasattr(kind, "__next__"))


def _places(
    models: list[nn.Module], holders: Iterable[object]
) -> list[tuple[Callable[[], Any], Callable[[Any], None]]]:
    """Return how to read and how to replace each iterator that these objects' code could reach, the nearest first."""
    everything = nn.ModuleList(models)
    modules, parameters = list(everything.modules()), parameters_in(everything)
    hooks = [hooks_on(everything), *filter(None, map(hooks_on, parameters))]
    owners = [*holders, *modules, *filter(vars, parameters)]
    pending = deque([*map(vars, owners), *hooks, *set(map(type, modules))])
    seen: dict[int, object] = {id(each): each for each in (*owners, *pending)}
    places, limit = [], _MAX_OBJECTS + _OBJECTS_PER_OWNER * len(owners)
    while pending:
        for holder, items, load, store in _tables(pending.popleft()):
            for key, value in items:
                kind = type(value)
                if kind in PLAIN or issubclass(kind, Tensor) or (issubclass(kind, dict) and not dict.__len__(value)):
                    continue
                if key is not _READ_ONLY and _leads_to_iterator(value):
                    places.append((partial(load, holder, key), partial(store, holder, key)))
                if id(value) not in seen and len(seen) < limit:
                    pending.append(seen.setdefault(id(value), value))
    return places  # type: ignore[return-value]


def _tables(value: Any) -> Iterator[_Table]:
    kind = type(value)
    for base in (dict, list, deque, tuple):
        if issubclass(kind, base) and base.__len__(value) <= _MAX_ITEMS:
            yield _container(value, base)
    if kind is FunctionType:
        yield from _function_tables(value)
    elif kind is CellType:
        yield _attributes(value, ["cell_contents"])
    elif kind in _METHODS:
        yield _read_only([value.__self__, getattr(value, "__func__", None)])
    elif kind is partial:
        yield _read_only([value.func, value.args, value.keywords])
    elif kind in (staticmethod, classmethod, property):
        yield _read_only([value.fget if kind is property else value.__func__])
    elif issubclass(kind, type):
        if _is_users(value):
            yield _Table(value, list(vars(value).items()), getattr, setattr)
            yield _read_only(value.__bases__)
    elif _is_open(kind):
        yield _attributes(value, slot_names(kind))
        yield _read_only([own_attribute(value, "__dict__", None), kind])
    elif kind is not ModuleType and package_of(kind) != "surefoot":  # a trainer leads to the user's data module
        table = own_attribute(value, "__dict__", {})
        yield _read_only(each for each in list(table.values()) if _is_users(type(each)))


def _function_tables(function: FunctionType) -> Iterator[_Table]:
    yield _read_only(function.__closure__ or ())
    if _is_users(function):
        names = _names_in(function.__code__)
        yield _attributes(function, ["__defaults__", "__kwdefaults__", "__dict__"])
        yield (named := _named(function.__globals__, names))
        for _, value in named.items:
            if type(value) is ModuleType and _is_users(value):
                yield _named(vars(value), names)


def _container(value: Any, base: Any) -> _Table:
    if base is tuple:
        return _read_only(tuple.__iter__(value))
    items = list(dict.items(value) if base is dict else enumerate(base.__iter__(value)))
    return _Table(value, items, base.__getitem__, base.__setitem__)


def _named(table: dict[str, Any], names: set[str]) -> _Table:
    return _Table(table, [(name, table.get(name)) for name in names], dict.__getitem__, dict.__setitem__)


def _attributes(value: Any, names: list[str]) -> _Table:
    return _Table(value, [(name, own_attribute(value, name, None)) for name in names])


def _read_only(values: Iterable[Any]) -> _Table:
    return _Table(None, [(_READ_ONLY, value) for value in values])


def _is_open(kind: type) -> bool:
    return package_of(kind) not in CLOSED or issubclass(kind, NAMESPACES)


def _is_users(code: Any) -> bool:
    """Take a class, a function or a Python module."""
    package = package_of(code)
    return package not in CLOSED and package not in LIBRARIES
