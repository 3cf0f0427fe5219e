"""Wraps a function or a method for a while, where torch or a framework has no hook."""

import functools
import weakref
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any


def wrap(owner: object, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Send calls of `owner.name` to `around(original, *args, **kwargs)`, and return what undoes that.

    The owner is a module, a class or one object. On an object the wrapper is a bound method, because torch's
    learning rate schedulers take `optimizer.step` apart. Nothing here keeps that object alive.
    """
    earlier, original = vars(owner).get(name), getattr(owner, name)
    is_object, reference = not isinstance(owner, (type, ModuleType)), weakref.ref(owner)
    is_bound = is_object and earlier is None and isinstance(original, MethodType) and original.__self__ is owner
    function, is_wrapped = original.__func__ if is_bound else original, True

    @functools.wraps(getattr(original, "__func__", getattr(type(owner), name, original)) if is_object else original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = MethodType(function, reference()) if is_bound else function
        return around(call, *args[is_object:], **kwargs) if is_wrapped else call(*args[is_object:], **kwargs)

    # Others mark their own wrappers, and a scheduler warns if its mark has gone from `optimizer.step`.
    vars(wrapper).update(dict(getattr(earlier, "__dict__", {})) | vars(wrapper))
    installed = MethodType(wrapper, weakref.proxy(owner)) if is_object else wrapper
    _assign(owner, name, installed)

    def unwrap() -> None:
        nonlocal around, is_wrapped
        around, is_wrapped = ignore, False  # for whoever has wrapped it since, or holds the wrapper
        if (owner := reference()) is None or vars(owner).get(name) is not installed:
            return
        if earlier is not None:
            _assign(owner, name, earlier)
        elif is_object:
            del vars(owner)[name]
        else:
            delattr(owner, name)

    return unwrap


def around(handler: Callable[..., Any]) -> Callable[[Any, str], Callable[[], None]]:
    """Return an installer that wraps with `handler(original, *args, **kwargs)`."""
    return functools.partial(wrap, around=handler)


def _assign(owner: object, name: str, value: Any) -> None:
    if isinstance(owner, (type, ModuleType)):
        setattr(owner, name, value)
    else:  # an object's own `__setattr__` may pass the assignment on to something that it wraps
        vars(owner)[name] = value


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stand in for a method that must do nothing."""
