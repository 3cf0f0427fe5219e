"""The public face of the loop: its options, its runs and its checkpoints."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from surefoot._incidents import Incident
from surefoot._trainer import options
from surefoot._trainer.guarding import Guarding
from surefoot._trainer.hooks import Hooks
from surefoot._trainer.loop import Loop
from surefoot._trainer.metrics import Metrics, name_metrics
from surefoot._trainer.progress import ProgressDisplay
from surefoot._trainer.step import Step
from surefoot.callbacks._state import Phase, State
from surefoot.schedules._schedule import require_count

logger = logging.getLogger("surefoot")


class Trainer:
    """A guarded training loop with callbacks. Options that it does not list go to `Guard`.

    A batch is `(x, y_true)`, and its loss is `criterion(model(x), y_true)`. The scheduler steps after each
    update. `state` is what callbacks see.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        criterion: Callable[..., Tensor],
        *,
        callbacks: Iterable[Any] = (),
        metrics: Metrics = (),
        scheduler: LRScheduler | None = None,
        device: torch.device | str | None = None,
        autocast: torch.dtype | None = None,
        scaler: torch.amp.GradScaler | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        progress: bool = True,
        guard: bool = True,
        **guard_options: Any,
    ) -> None:
        options.check_parts(model, optimizer, criterion, scheduler)
        options.check_numerics(autocast, accumulate, clip_norm=clip_norm, clip_value=clip_value)
        options.check_guard(guard, guard_options)
        device = options.place_on(device, model, optimizer, criterion)
        scaler = options.choose_scaler(scaler, autocast, device)
        self.state = state = State(
            trainer=self,
            model=model,
            optimizer=optimizer,
            criterion=criterion,
            scheduler=scheduler,
            scaler=scaler,
            device=device,
        )
        hooks = Hooks([*callbacks, ProgressDisplay()] if progress else callbacks, state)
        step = Step(state, hooks, autocast=autocast, clip_norm=clip_norm, clip_value=clip_value)
        if step.needs_closure and (accumulate > 1 or scaler is not None):
            raise ValueError(f"{type(optimizer).__name__} works with neither accumulation nor a scaler.")
        state.loss_fn = step.loss_fn
        guarding = Guarding(state, guard_options if guard else None)
        self._loop = Loop(state, hooks, step, guarding, name_metrics(metrics), accumulate)
        self._running = False
        hooks.fire("on_init")

    @property
    def incidents(self) -> list[Incident]:
        """What the guard has recorded, over every `fit`."""
        return self._loop.guarding.incidents

    def fit(
        self, train: Iterable[Any], validation: Iterable[Any] | None = None, *, epochs: int = 1
    ) -> list[dict[str, Any]]:
        """Train until `epochs` epochs are done in all, and return the history: the metrics of each epoch."""
        state = self.state
        require_count("epochs", epochs, least=0)
        to_do = range(len(state.history), epochs)
        options.check_data("train", train, passes=len(to_do))
        if validation is not None:
            options.check_data("validation", validation, passes=len(to_do))
        if state.history and not to_do:
            logger.warning("Nothing to train: epochs=%d counts the %d already done.", epochs, to_do.start)
        with self._run("train"), self._loop.guarding.attached():
            self._loop.fit(train, validation, to_do)
        return list(state.history)

    def evaluate(self, validation: Iterable[Any]) -> dict[str, Any]:
        """Return the loss and the metrics on validation data, named `val_loss` and so on."""
        return self._evaluate(validation, "validation")

    def test(self, test: Iterable[Any]) -> dict[str, Any]:
        """Return the loss and the metrics on test data, named `test_loss` and so on."""
        return self._evaluate(test, "test")

    def state_dict(self) -> dict[str, Any]:
        """Return all that a run needs to go on exactly, in a form that loads with `weights_only=True`."""
        if self._loop.bookmark.batches in self._loop.window[1:]:
            logger.warning("This checkpoint falls inside an accumulation window, whose gradients it leaves out.")
        saved = {name: part.state_dict() for name, part in self._parts().items()}
        return {**saved, "history": copy.deepcopy(self.state.history)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to a saved place. The next `fit`, given the same data, continues from there."""
        self._require_idle()
        parts = self._parts()
        if differing := sorted(state_dict.keys() ^ {*parts, "history"}):
            raise ValueError(f"This is no checkpoint of a Trainer like this one: only one has {differing[:5]}.")
        for name, part in parts.items():
            # An optimizer keeps the tensors that it is given, and would train the checkpoint itself.
            part.load_state_dict(state_dict[name] if name == "model" else copy.deepcopy(state_dict[name]))
        self.state.history = copy.deepcopy(state_dict["history"])
        self._loop.window = range(0)

    def _evaluate(self, data: Iterable[Any], phase: Phase) -> dict[str, Any]:
        options.check_data(phase, data)
        with self._run(phase):
            self._loop.evaluate(data, phase)
        return self.state.metrics

    @contextmanager
    def _run(self, phase: Phase) -> Iterator[None]:
        """Start from a clean state, and end with `on_end` whatever happens."""
        state = self.state
        self._require_idle()
        state.phase, state.metrics, state.stop_training, state.exception = phase, {}, False, None
        state.epoch = 0  # also when resuming: torchbearer's schedulers would otherwise take a step too many
        self._running = True
        try:
            yield
        except BaseException as error:
            state.exception = error
            raise
        finally:
            self._running = False
            self._loop.hooks.end()
            state.exception = None  # its traceback would keep the step's tensors alive

    def _require_idle(self) -> None:
        if self._running:
            raise RuntimeError("This trainer is running. From a callback, use a second Trainer.")

    def _parts(self) -> dict[str, Any]:
        state = self.state
        parts = {
            "model": state.model,
            "optimizer": state.optimizer,
            "scheduler": state.scheduler,
            "scaler": state.scaler,
            "guard": self._loop.guarding,
            "callbacks": self._loop.hooks,
            "metrics": self._loop.meter,
            "progress": self._loop.bookmark,
        }
        return {name: part for name, part in parts.items() if part is not None}
