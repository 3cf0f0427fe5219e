"""Tells a run that no guard can see so, in its first steps. It imports nothing until a backward pass needs a look."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, ref

from surefoot._auto.summary import Summary
from surefoot._failures import ignoring_failures
from surefoot._patching import PatchGroup, own_calls
from surefoot._patching.imports import ImportWatcher

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from surefoot._auto.outside_updates import OutsideUpdates

#: An optimizer may wait this many backward passes for its turn, as the outer one in meta-learning does.
_PATIENCE = 200
_PASSES_WATCHED = 160
_REASON = (
    "its weights are updated by hand, or by an optimizer that is not a torch.optim.Optimizer, and such an update "
    "cannot be withheld. To guard it, update them with the step() of a torch.optim optimizer."
)


class UnguardedRuns:
    """Looks at the backward passes that no update of an optimizer follows."""

    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self.built: WeakSet[Optimizer] = WeakSet()
        #: By id. Unlike a `WeakSet`, it costs a step no Python call.
        self.stepped: dict[int, ref[Optimizer]] = {}
        #: Since an optimizer last stepped.
        self.passes = 0
        self._updates: OutsideUpdates | None = None
        self._watched = self._latest_watched = 0
        self.close = _PATCHES.subscribe(self)

    def note_first_step(self, optimizer: "Optimizer") -> None:
        self.stepped[id(optimizer)] = ref(optimizer, partial(self.stepped.pop, id(optimizer)))

    def latest_leaves(self) -> list["Tensor"]:
        """Return the tensors that the latest backward pass has reached, if it was looked at."""
        return self._updates.leaves() if self._updates else []

    def watch(self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.passes != self._latest_watched + 1:
            self._updates, self._watched = None, 0
        self._watched, self._latest_watched = self._watched + 1, self.passes
        if self._watched <= _PASSES_WATCHED and self._updates is None:
            with ignoring_failures():  # surefoot cannot load here, which is reported for the first optimizer
                from surefoot._auto.outside_updates import OutsideUpdates

                self._updates = OutsideUpdates()
        if self._updates is None or (self._watched > _PASSES_WATCHED and not self._updates.are_proven):
            return run(*args, **kwargs)
        result = run(*args, **kwargs) if self._updates.are_proven else self._updates.watch(run, args, kwargs)
        if self._updates.are_proven:
            with ignoring_failures():
                self._tell(self._updates)
        return result

    def _tell(self, updates: "OutsideUpdates") -> None:
        from surefoot._auto.models import trains

        ids = set(updates.ids)
        holders = [optimizer for optimizer in self.built if trains(optimizer, ids)]
        if not holders and self.passes < _PATIENCE and any(map(updates.may_be_copies, self.built)):
            return
        self._updates, self._watched = None, _PASSES_WATCHED
        is_stepped = any(id(each) in self.stepped for each in holders)  # LBFGS runs many passes within one step
        if not (is_stepped or any(trains(each, ids) for each in _guarded_optimizers())) and (name := updates.name()):
            self._summary.refuse(name, _REASON)


def _guarded_optimizers() -> list["Optimizer"]:
    """Return those of the guards that have seen an update, which an adapter may report in an optimizer's place."""
    hooks = sys.modules.get("surefoot._guard.global_hooks")
    runs = [each.controller for each in hooks.PATCHES.listeners()] if hooks else []
    return [each for run in runs if run.state.log.has_updated is not None for each in run.components.optimizers]


def _install(owner: Any, name: str) -> Callable[[], None]:
    original, watch = getattr(owner, name), UnguardedRuns.watch

    @wraps(original)
    def run_engine(*args: Any, **kwargs: Any) -> Any:
        for reference in () if own_calls.depth else _PATCHES.references:
            if runs := reference():
                runs.passes += 1
                if runs.passes > _PATIENCE or not runs.stepped:
                    return watch(runs, original, args, kwargs)
        return original(*args, **kwargs)

    def keep_from_dynamo(_: object) -> None:
        """Importing it takes seconds, so that is left to the program."""
        nonlocal watch
        with ignoring_failures():  # surefoot cannot load here
            from surefoot._compat.compiler import eagerly, never_compile

            never_compile(run_engine)
            watch = eagerly(watch)

    imports = ImportWatcher({"torch._dynamo": keep_from_dynamo})

    def undo() -> None:
        imports.close()
        if getattr(owner, name) is run_engine:
            setattr(owner, name, original)

    setattr(owner, name, run_engine)
    return undo


_PATCHES: PatchGroup[UnguardedRuns] = PatchGroup("unguarded", engine=_install)
