"""Messages name a model, an optimizer or a dataset by its class, so what stands for one takes that name."""

from functools import cache
from typing import TypeVar

T = TypeVar("T")


@cache
def named(base: type[T], name: str) -> type[T]:
    return type(name, (base,), {"__module__": base.__module__})
