"""A callback's guard: built when a run starts, driven batch by batch, and kept as plain state between runs."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot._guard import Guard
from surefoot._guard.engine import Engine
from surefoot._guard.explaining import logged_failure
from surefoot._guard.options import Options
from surefoot._incidents import Incident, from_json
from surefoot._tensors.parallel import DataParallel

Replay = Callable[[Any], Tensor]


class Attachment:
    """Between runs it holds no model and no hook, so the callback can be copied and pickled."""

    def __init__(self, options: dict[str, Any]) -> None:
        _check_options(options)
        self._options = options
        self.guard: Guard | None = None
        self.incidents: list[Incident] = []
        self._state: dict[str, Any] = {}
        #: Whether the state was loaded for the next run; if not, the framework's step at which it was left.
        self._loaded, self._left_at = False, 0
        #: How to repeat each batch of the current step.
        self._replays: list[Replay] = []

    @property
    def engine(self) -> Engine:
        assert self.guard
        return self.guard._engine

    def attach(
        self, model: nn.Module, wrapped: nn.Module, optimizers: Sequence[Optimizer], *, step: int, **parts: Any
    ) -> None:
        """Guard a run that is about to take the given step. `parts` are its scheduler and scaler.

        `wrapped` is the model inside DDP, if any. Incidents use the names of the model that the user wrote.
        """
        parallel = DataParallel(wrapped)
        self.guard = Guard(model, optimizers, **parts | {"process_group": parallel.process_group} | self._options)
        if parallel.process_group is not None:
            self.engine.run.parallel = parallel
        if self._state and (self._loaded or 0 < step == self._left_at):
            self.guard.load_state_dict(self._state)
        else:
            self.engine.verdicts.journal.counts["steps"] = step
        self.incidents, self._loaded = self.guard.incidents, False

    def detach(self, step: int) -> None:
        """Remove the guard. A run that starts at this very step carries its state on."""
        if self.guard:
            self.guard.close()
            self._state, self._left_at = self.guard.state_dict(), step
            self.guard, self._replays = None, []

    def begin(self, batch: Any, replay: Replay) -> bool:
        """Start a batch, which `replay(batch)` can repeat. Return whether it is the first of a step."""
        self.engine.begin(batch)
        assert self.engine.window
        earlier = len(self.engine.window.items) - 1
        self._replays[earlier:] = [replay]
        return not earlier

    def explain(self, *, whole_step: bool = False) -> None:
        """Repeat the faulty batch. With `whole_step` its replay also runs the backward pass and the optimizers."""
        engine, window = self.engine, self.engine.window
        assert window
        assert window.fault
        replay = self._replays[window.fault.item]
        if not whole_step:
            engine.explain(replay)
            return
        for batch in engine.repeat():
            with logged_failure():
                replay(batch)

    def step_is_over(self) -> bool:
        """Return whether the open step takes no more batches."""
        return self.engine.window is not None and self.engine.window.over

    def counts(self) -> dict[str, int]:
        """Return the counts under the names that they are logged by."""
        assert self.guard
        return {f"surefoot/{name}": count for name, count in self.guard.counts.items() if name != "steps"}

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict() if self.guard else self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.guard:
            self.guard.load_state_dict(state)
        else:
            self.incidents = [from_json(incident) for incident in state.get("incidents", ())]
            self._state, self._loaded = state, True


def _check_options(options: dict[str, Any]) -> None:
    """Check them as `Guard` will, before there is a model to give it."""
    parameters = inspect.signature(Guard).parameters.values()
    defaults = {option.name: option.default for option in parameters if option.kind is option.KEYWORD_ONLY}
    if unknown := sorted(options.keys() - defaults.keys()):
        raise TypeError(f"GuardCallback has no option {unknown[0]!r}. It takes {', '.join(defaults)}.")
    Options(**{field.name: options.get(field.name, defaults[field.name]) for field in fields(Options)})
