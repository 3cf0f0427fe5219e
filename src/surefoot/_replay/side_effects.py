"""Tells, without running anything, whether a replay could have an effect that its sandbox does not undo.

Code can change only what it can reach: its arguments, its modules' attributes, its closures and the globals that it
names. A replay is cleared only if all of those are tensors, constants, and code that passes the same test.
"""

import builtins
import dis
import enum
import functools
import numbers
from collections.abc import Iterator
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot._compat.custom_functions import applied_function
from surefoot._compat.hooks import hooks_on, other_threads_may_draw, package_of
from surefoot._compat.module_tables import buffer_table, parameter_table
from surefoot._replay.recorded_step import RecordedStep
from surefoot._state.modules import modules_by_name

#: Their code is taken to change only tensors, the global generators, and what it is handed.
LIBRARIES = {"torch", "torchvision", "transformers", "timm", "peft", "accelerate", "einops", "surefoot"}
LIBRARIES |= {"math", "numpy", "random", "functools", "itertools", "operator", "_operator", "typing"}
_BUILTINS = {abs, all, any, divmod, hasattr, isinstance, len, max, min, pow, round, sorted, sum}
_CONSTANTS = (numbers.Number, str, bytes, type(None), type(...), range, slice, enum.Enum, np.generic, np.dtype)
_TORCH_VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator)
_ASSIGNMENTS = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}
_ITEM_ASSIGNMENTS = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_MUTATORS = {"append", "extend", "insert", "remove", "pop", "popitem", "clear", "add", "discard", "update"}
_MUTATORS |= {"setdefault", "sort", "reverse", "fill", "shuffle"}


class _SideEffectError(Exception):
    pass


def possible_side_effect(step: RecordedStep, model: nn.Module) -> str | None:
    """Return a clause on why a replay might leave a trace, or None if it cannot."""
    if other_threads_may_draw():
        return "another thread may be drawing random numbers"
    try:
        _Reach().check([model, *step.code])
    except _SideEffectError as error:
        return f"running the step again could have side effects, through {error}"
    return None


class _Reach:
    """Follows all that some code can reach."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        #: The modules and classes whose attributes the code may read, and every attribute name that it has.
        self._holders: list[object] = []
        self._names = {"forward", "backward", "__call__", "__getattr__", "__getitem__", "__iter__"}
        self._has_container = False
        self._mutator: str | None = None

    def check(self, roots: list[Any]) -> None:
        self._visit(tuple(roots))
        visited = 0
        while visited < (visited := len(self._seen)):
            for holder in list(self._holders):
                self._visit_all(self._attributes(holder))
        if self._has_container and self._mutator:
            raise _SideEffectError(self._mutator)

    def _attributes(self, holder: object) -> Iterator[object]:
        kinds = (holder if isinstance(holder, type) else type(holder)).__mro__
        for kind in kinds:
            if package_of(kind) not in (*LIBRARIES, "builtins"):
                yield from (vars(kind)[name] for name in self._names & vars(kind).keys())
        if isinstance(holder, nn.Module):  # a library's layer calls the functions that it was given
            yield from (value for name, value in vars(holder).items() if name in self._names or callable(value))

    def _visit_all(self, values: Any) -> None:
        for value in list(values):
            self._visit(value)

    def _visit(self, value: Any) -> None:
        if isinstance(value, (*_CONSTANTS, *_TORCH_VALUES)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type) and package_of(value) not in (*LIBRARIES, "builtins"):
            self._holders.append(value)
        else:
            self._has_container |= isinstance(value, (list, set, dict, np.ndarray))
            self._visit_all(_parts(value))

    def _visit_module(self, outermost: nn.Module) -> None:
        self._visit_all(hooks_on(outermost))
        for module in modules_by_name(outermost).values():
            self._seen[id(module)] = module
            self._holders.append(module)
            self._visit_all([*hooks_on(module), *parameter_table(module).values(), *buffer_table(module).values()])

    def _visit_function(self, function: FunctionType) -> None:
        self._visit_all(cell.cell_contents for cell in function.__closure__ or ())
        if package_of(function) in LIBRARIES:
            return
        self._visit_all([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])
        name, codes = f"{function.__qualname__}()", [function.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            self._names.update(code.co_names)
            for step in dis.get_instructions(code):
                rebinds = step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars
                if step.opname in _ASSIGNMENTS or rebinds:
                    raise _SideEffectError(f"{step.argval} in {name}")
                if step.opname in _ITEM_ASSIGNMENTS or not _MUTATORS.isdisjoint(code.co_names):
                    self._mutator = name
                if step.opname == "LOAD_GLOBAL":
                    self._visit(function.__globals__.get(step.argval, vars(builtins).get(step.argval)))


def _parts(value: Any) -> list[Any]:
    """Return what can be reached through a value that is harmless in itself."""
    if isinstance(value, (tuple, frozenset, list, set, dict)):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    if function := isinstance(value, BuiltinFunctionType) and applied_function(value):
        return [function]
    is_native = isinstance(value, (MethodDescriptorType, ClassMethodDescriptorType))
    if is_native and package_of(value.__objclass__) in LIBRARIES:  # Tensor.detach, Function.apply
        return []
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func, value.args, *value.keywords.values()]
    if isinstance(value, (type, np.ndarray, np.ufunc)) or (
        isinstance(value, BuiltinFunctionType) and value in _BUILTINS
    ):
        return []
    if type(value).__module__.startswith(("torch.distributed", "torch._C._distributed")):  # the replayer sees to those
        return hooks_on(value) if isinstance(value, Tensor) else []
    if package_of(value) in LIBRARIES:
        if isinstance(value, Tensor):
            return hooks_on(value)
        if isinstance(value, ModuleType):
            return []
        if isinstance(value, BuiltinFunctionType):
            return [value.__self__]
        if hasattr(value, "__dict__"):  # such as a configuration, or autocast
            return [part for name, part in vars(value).items() if not name.startswith("__")]
    raise _SideEffectError(getattr(value, "__name__", None) or f"a {type(value).__name__}")
