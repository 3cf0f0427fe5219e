"""Fires the hooks of a list of callbacks, and keeps onlookers out of a replay."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from surefoot._compat.attributes import tensor_versions
from surefoot._tensors.trees import leaves
from surefoot.callbacks import Callback, State
from surefoot.callbacks._callback import HOOKS
from surefoot.callbacks._decorated import Decorated, firings, restore_firings

logger = logging.getLogger("surefoot")


class Hooks:
    """The callbacks of one trainer. A hook that no callback overrides costs one empty loop."""

    def __init__(self, callbacks: Iterable[Any], state: State) -> None:
        self._callbacks = list(callbacks)
        self._state = state
        for callback in self._callbacks:
            if isinstance(callback, type):
                raise TypeError(f"Pass an instance of the callback: {callback.__name__}(), with brackets.")
            if not _is_callback(callback):
                raise TypeError(
                    f"{callback!r} has no hook. Decorate a function with one, such as @on_step_training, "
                    "or subclass Callback."
                )
        self._methods = {
            hook: [(id(c), getattr(c, hook)) for c in self._callbacks if _overrides(c, hook)] for hook in HOOKS
        }
        #: By id, whether a callback has ever changed a step. One that has not yet run in a step is absent.
        self._changes_steps: dict[int, bool] = {}

    def fire(self, hook: str) -> None:
        """Call the hook of each callback, in order."""
        for _, method in self._methods[hook]:
            method(self._state)

    def fire_in_step(self, hook: str) -> None:
        """Call a hook that can change the step. A replay leaves out the callbacks that only ever looked."""
        state = self._state
        for key, method in self._methods[hook]:
            if self._changes_steps.get(key, state.replaying):
                method(state)
            elif not state.replaying:
                # `before` keeps the old objects alive, so that no new one can take over their ids.
                before = _step_values(state, hook)
                marks = _marks(before)
                method(state)
                self._changes_steps[key] = _marks(_step_values(state, hook)) != marks

    def may_change_gradients(self) -> bool:
        """Return whether a callback with an `on_backward` hook has changed a step."""
        return any(self._changes_steps.get(key) for key, _ in self._methods["on_backward"])

    def end(self) -> None:
        """Call every `on_end`. The first exception, the run's own included, is the one that is raised."""
        first = self._state.exception
        for _, method in self._methods["on_end"]:
            try:
                method(self._state)
            except Exception as error:
                if first is None:
                    first = error
                else:
                    logger.exception("A callback's on_end failed after an earlier exception.")
        if first is not None and first is not self._state.exception:
            raise first

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each callback that has any."""
        saved = {
            name: {"state": getattr(callback, "state_dict", dict)(), "firings": dict(firings(callback))}
            for name, callback in self._named().items()
        }
        return {name: entry for name, entry in saved.items() if any(entry.values())}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Match callbacks by name, so that a resumed run may add, drop or reorder some."""
        named = self._named()
        if absent := sorted(saved.keys() - named.keys()):
            logger.warning("The checkpoint holds the state of callbacks that this trainer lacks: %s.", absent)
        for name, callback in named.items():
            entry = saved.get(name, {})
            restore_firings(callback, entry.get("firings", {}))
            if entry.get("state"):
                callback.load_state_dict(entry["state"])

    def _named(self) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        named = {}
        for callback in self._callbacks:
            name = getattr(callback, "__name__", type(callback).__name__)
            counts[name] += 1
            named[f"{name} {counts[name]}"] = callback
        return named


def _is_callback(candidate: object) -> bool:
    has_hook = _overrides if isinstance(candidate, Decorated) else hasattr
    return any(has_hook(candidate, hook) for hook in HOOKS)


def _overrides(callback: object, hook: str) -> bool:
    method = getattr(callback, hook, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, hook)


def _step_values(state: State, hook: str) -> list[Any]:
    values = [state.loss]
    for value in (state.x, state.y_true, state.y_pred):
        values += [value] if value is None or isinstance(value, Tensor) else (v for _, v in leaves(value))
    values += (value for value in state.extras.values() if isinstance(value, Tensor))
    if hook == "on_backward":
        values += (parameter.grad for group in state.optimizer.param_groups for parameter in group["params"])
    return values


def _marks(values: list[Any]) -> list[int]:
    return [*map(id, values), *tensor_versions([value for value in values if isinstance(value, Tensor)])]
