"""How messages name the inputs of a recorded step."""

from collections.abc import Callable
from typing import Any


class InputKey(str):
    """A key of a recorded step's inputs, such as "tensor_2". Saved steps are replayed by these keys.

    `written()` returns the input as the user's code has it, such as 'batch["y"]'. It may read source files.
    """

    written: Callable[[], str]

    def __new__(cls, key: str, written: Callable[[], str]) -> "InputKey":
        self = super().__new__(cls, key)
        self.written = written
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def input_name(inputs: Any, path: str) -> str:
    """Return the user's name for a path in a step's inputs. A batch that the user has built has it as its path."""
    keys = (key for key in (inputs if type(inputs) is dict else ()) if isinstance(key, InputKey))
    return next((key.written() for key in keys if key == path.partition(".")[0]), path)


def public_path(inputs: Any, path: str) -> str:
    """Return the path for a diagnosis: that of a module's argument, or else the user's name for the input."""
    if path.partition(".")[0].partition("_")[0] != "tensor" or (name := input_name(inputs, path)) == path:
        return path
    return f"{name} (in the loop)" if name.partition(".")[0] in inputs else name  # or it would be another's path
