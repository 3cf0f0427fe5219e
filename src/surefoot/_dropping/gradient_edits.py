"""What a loop does to its gradients between a backward pass and the update, which a second run would have to repeat."""

from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

from torch import Tensor

from surefoot._compat.dispatch import dense_parts
from surefoot._recording import recorder
from surefoot._recording.arguments import arrays_in, replace_arrays
from surefoot._recording.calls import Kind, classify, name_of
from surefoot._state.components import TrainingComponents

_UPDATES_WATCHED = 2
#: The scaler is asked to do this again. Clipping by norm has a patch of its own, and is not seen here.
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


class GradientEdits:
    """Watches the first steps, and any that is known to be bad. Watching all would slow a healthy run."""

    def __init__(self, components: TrainingComponents) -> None:
        self._components = components
        self._watcher: Any = WeakMethod(self._note_call)
        self.is_watching = self.is_unknown = False
        self.updates_to_watch = _UPDATES_WATCHED
        self._storages: set[int] = set()
        #: The calls that clip by value, with each parameter in the place of its gradient.
        self._clamps: list[tuple[Callable[..., Any], Any, Any]] = []

    @property
    def can_be_repeated(self) -> bool:
        return (self.is_watching or self.updates_to_watch < _UPDATES_WATCHED) and not self.is_unknown

    def watch(self) -> None:
        """Call it after a backward pass."""
        if (thread := recorder.paused()).is_active:
            self._storages = _storages([*self._components.gradients(), *self._components.leaves()])
            self._clamps = []
            thread.watchers += [self._watcher] * (not self.is_watching)
            self.is_watching = True

    def stop(self) -> None:
        if self.is_watching:
            self.is_watching, self.updates_to_watch = False, max(self.updates_to_watch - 1, 0)
            recorder.paused().watchers[:] = [each for each in recorder.paused().watchers if each is not self._watcher]

    def clamp_again(self) -> None:
        for function, args, kwargs in self._clamps:
            if all(parameter.grad is not None for parameter in arrays_in(args)):
                function(*replace_arrays(args, lambda parameter: parameter.grad), **kwargs)

    def _note_call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name, kind = name_of(function), classify(function)[0]
        is_write = kind in (Kind.WRITE, Kind.ASSIGN, Kind.COLLECTIVE) or name in ("set grad", "set data")
        written = arrays_in([args[:1] * is_write, kwargs.get("out"), kwargs.get("input") if is_write else None])
        if name in (_UNSCALE, "set requires_grad") or self._storages.isdisjoint(_storages(written)):
            return
        owners = {id(leaf.grad): leaf for leaf in self._components.leaves()}
        if "clamp" in name and not arrays_in(kwargs) and all(id(array) in owners for array in arrays_in(args)):
            self._clamps.append((function, replace_arrays(args, lambda gradient: owners[id(gradient)]), kwargs))
        else:
            self.is_unknown = True


def _storages(tensors: list[Any]) -> set[int]:
    parts = (part for tensor in tensors if isinstance(tensor, Tensor) for part in dense_parts(tensor))
    return {part.untyped_storage().data_ptr() for part in parts} - {0}
