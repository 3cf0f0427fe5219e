"""Changes a framework's objects for a while, where its callbacks are told too little or too late."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def wrap(owner: object, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Send calls of one object's method to `around(method, *args, **kwargs)`. Return what undoes that."""
    earlier, method = vars(owner).get(name), getattr(owner, name)
    wrapper = vars(owner)[name] = functools.partial(around, method)

    def unwrap() -> None:
        if vars(owner).get(name) is not wrapper:  # someone else has wrapped it since, and will go on calling it
            wrapper.__setstate__((method, (), {}, None))  # type: ignore[attr-defined]
        elif earlier is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = earlier

    return unwrap


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stand in for a method that must do nothing."""


@contextmanager
def attributes_kept(owner: object) -> Iterator[None]:
    """Undo what the block assigns to an object, or adds to its lists and dicts, as code that tallies does."""
    saved: dict[int, tuple[Any, Any]] = {}
    waiting: list[Any] = [vars(owner)]
    while waiting:
        container = waiting.pop()
        if isinstance(container, (dict, list)) and id(container) not in saved:
            contents = dict(container) if isinstance(container, dict) else copy.copy(container)
            saved[id(container)] = container, contents
            waiting.extend(contents.values() if isinstance(contents, dict) else ())
    try:
        yield
    finally:
        for container, contents in saved.values():
            _refill(container, contents)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    for key in container.keys() - contents.keys():
        del container[key]
    for key, value in contents.items():
        if key not in container or container[key] is not value:
            container[key] = value
