"""Finds objects to which nothing that the guard holds refers."""

import gc
from typing import Any


def instances_of(kind: type) -> list[Any]:
    """Walk the heap. `isinstance` would ask each object for its `__class__`, at which some proxies warn."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]
