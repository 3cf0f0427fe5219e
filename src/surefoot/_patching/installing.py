"""Installs the table's patches.

They have one lifetime. A group goes in when it first gets a listener, each patch as soon as its module has been
imported, and all come out together when no group has a listener left. A patch without a listener does nothing.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import reduce
from types import ModuleType
from typing import Any, Generic, TypeVar

from surefoot._patching.imports import ImportWatcher
from surefoot._patching.table import PATCHES

T = TypeVar("T")
#: Replaces an attribute, given its owner and its name, and returns what undoes that.
Installer = Callable[[Any, str], Callable[[], object]]

_lock = threading.RLock()
_installed: list["PatchGroup[Any]"] = []
_undo = ExitStack()


class PatchGroup(Generic[T]):
    """One group of the table, with an installer for each of its jobs, and the listeners to which they report."""

    def __init__(self, name: str, **installers: Installer) -> None:
        self._targets = {target: installers[job] for target, job in PATCHES[name].items()}
        self.references: tuple[weakref.ref[T], ...] = ()

    def listeners(self) -> list[T]:
        return list(filter(None, map(weakref.ref.__call__, self.references)))

    def subscribe(self, listener: T) -> Callable[[], object]:
        """Hold a listener weakly, and return what removes it."""
        with _lock:
            self.references += (reference := weakref.ref(listener),)
            if self not in _installed:
                _installed.append(self)
                modules = [target.partition(":")[0] for target in self._targets]
                _undo.callback(ImportWatcher(dict.fromkeys(modules, self._install)).close)
        remove = weakref.finalize(listener, self._unsubscribe, reference)
        remove.atexit = False
        return remove

    def probe(self) -> None:
        """Raise if an attribute is missing, for a group that works only as a whole."""
        for target in self._targets:
            module, _, path = target.partition(":")
            reduce(getattr, path.split("."), sys.modules[module])

    def _install(self, module: ModuleType) -> None:
        for target, install in self._targets.items():
            home, _, path = target.partition(":")
            *parents, name = path.split(".")
            owner: object = module
            for parent in parents:
                owner = getattr(owner, parent, None)  # an older version of a library may lack a class
            if home == module.__name__ and hasattr(owner, name):
                _undo.callback(install(owner, name))

    def _unsubscribe(self, reference: "weakref.ref[T]") -> None:
        with _lock:
            self.references = tuple(other for other in self.references if other is not reference)
            if not any(group.references for group in _installed):
                _installed.clear()
                _undo.close()
