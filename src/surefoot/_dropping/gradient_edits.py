"""What a loop does to its gradients between a backward pass and the update, which a second run would have to repeat."""

from collections.abc import Callable
from operator import sub
from typing import Any
from weakref import WeakMethod

from torch import Tensor

from surefoot._compat.attributes import tensor_versions
from surefoot._compat.dispatch import dense_parts
from surefoot._recording import recorder
from surefoot._recording.arguments import arrays_in, replace_arrays
from surefoot._recording.calls import Kind, classify, name_of
from surefoot._state.components import TrainingComponents

# An edit through `.data` that begins after these may go unseen, and is then missing from a step that is run again.
_UPDATES_WATCHED = 2
#: The scaler is asked to do this again. Clipping by norm has a patch of its own, and is not seen here.
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


class GradientEdits:
    """Watches the first steps, and any that is known to be bad. Watching all would slow a healthy run."""

    def __init__(self, components: TrainingComponents) -> None:
        self._components = components
        self._watcher: Any = WeakMethod(self._note_call)
        self.is_watching = self._has_watched = self.is_unknown = False
        self.updates_to_watch = _UPDATES_WATCHED
        self._storages: set[int] = set()
        self._after_backward: tuple[list[int], list[int]] = [], []
        self._usual_writes: set[int] | None = None
        self._is_redone = False
        #: The calls that clip by value, with each parameter in the place of its gradient.
        self._clamps: list[tuple[Callable[..., Any], Any, Any]] = []

    @property
    def can_be_repeated(self) -> bool:
        return self._has_watched and not self.is_unknown

    def backward_ended(self) -> None:
        gradients = self._components.gradients()
        self._after_backward, self._is_redone = (list(map(id, gradients)), tensor_versions(gradients)), False

    def redone(self) -> None:
        if self.is_watching and self._usual_writes is None:  # this step no longer shows what is usual
            self.updates_to_watch += 1
        self._is_redone = True

    def are_as_watched(self, optimizer: object) -> bool:
        """Return whether this step's edits can be repeated. A loop may start on new ones, as to freeze a layer."""
        is_seen = self.is_watching or self._is_redone or optimizer is None
        return self.can_be_repeated and (is_seen or self._writes() == self._usual_writes)

    def _writes(self) -> set[int] | None:
        """Return how often the gradients have been written to since the backward pass. None if one was replaced."""
        (ids, versions), gradients = self._after_backward, self._components.gradients()
        return set(map(sub, tensor_versions(gradients), versions)) if ids == list(map(id, gradients)) else None

    def watch(self) -> None:
        """Call it after a backward pass."""
        if (thread := recorder.paused()).is_active:
            self._storages = _storages([*self._components.gradients(), *self._components.leaves()])
            self._clamps = []
            thread.watchers += [self._watcher] * (not self.is_watching)
            self.is_watching = self._has_watched = True

    def stop(self) -> None:
        if self.is_watching:
            self._usual_writes = self._usual_writes if self._is_redone else self._writes()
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
