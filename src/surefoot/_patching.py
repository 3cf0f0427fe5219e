"""Wraps a function or a method for a while, where torch or a framework has no hook."""

import functools
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any


def wrap(owner: object, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Send calls of `owner.name` to `around(original, *args, **kwargs)`, and return what undoes that.

    The owner is a module, a class or one object. On an object the wrapper is a bound method, because torch's
    learning rate schedulers take `optimizer.step` apart.
    """
    earlier, original = vars(owner).get(name), getattr(owner, name)
    is_object = not isinstance(owner, (type, ModuleType))
    call: Callable[..., Any] = functools.partial(around, original)

    @functools.wraps(getattr(original, "__func__", getattr(type(owner), name, original)) if is_object else original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(*args[is_object:], **kwargs)

    # Others mark their own wrappers, and a scheduler warns if its mark has gone from `optimizer.step`.
    vars(wrapper).update(dict(getattr(earlier, "__dict__", {})) | vars(wrapper))
    installed = MethodType(wrapper, owner) if is_object else wrapper
    # An object's own `__setattr__` may pass the assignment on to something that it wraps.
    assign = vars(owner).__setitem__ if is_object else functools.partial(setattr, owner)
    assign(name, installed)

    def unwrap() -> None:
        nonlocal call
        call = original  # for whoever has wrapped it since, or holds the wrapper
        if vars(owner).get(name) is not installed:
            return
        if earlier is not None:
            assign(name, earlier)
        elif is_object:
            del vars(owner)[name]
        else:
            delattr(owner, name)

    return unwrap


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stand in for a method that must do nothing."""
