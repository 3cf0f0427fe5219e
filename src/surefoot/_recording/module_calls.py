"""Takes the recorder's `Module.__call__` out of the way of modules that need not be seen."""

from collections.abc import Callable
from typing import Any

from surefoot._compat.interception import is_torchs_module_call


class ModuleCallSwitch:
    """Only outermost modules are recorded, and a model of any size should pay for no others.

    So the replacement runs torch's own code whenever the recorder is not looking for a module. Assigning to
    `Module.__call__` would do the same, but would empty the attribute caches of every module class, twice in a step.
    """

    def __init__(self) -> None:
        #: The switch is the whole process's, so while several threads record it stays on.
        self.is_shared = False
        self.follow(lambda: None, None)

    def follow(self, replacement: Callable[..., Any], original: Any) -> None:
        self.function = replacement
        #: Its code while it is off, and while it is on.
        self.codes = (original if is_torchs_module_call(original) else replacement).__code__, replacement.__code__
