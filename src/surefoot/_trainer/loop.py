"""The loop: epochs, their training and validation batches, and the hooks between them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from surefoot._trainer.bookmark import Bookmark
from surefoot._trainer.guarding import Guarding
from surefoot._trainer.hooks import Hooks
from surefoot._trainer.metrics import Meter, Metric
from surefoot._trainer.options import length
from surefoot._trainer.step import Step, to_device
from surefoot.callbacks._state import Phase, State


@dataclass(eq=False)
class Loop:
    """Runs a trainer's parts. A window is the batches whose gradients make one update."""

    state: State
    hooks: Hooks
    step: Step
    guarding: Guarding
    metrics: dict[str, Metric]
    accumulate: int
    bookmark: Bookmark = field(default_factory=Bookmark)
    #: The batch indices of the current window.
    window: range = range(0)

    def __post_init__(self) -> None:
        self.meter = Meter(self.metrics, self.state)

    def fit(self, train: Iterable[Any], validation: Iterable[Any] | None, epochs: range) -> None:
        """Run the given epochs, from `on_start` to the last `on_checkpoint`."""
        state, fire = self.state, self.hooks.fire
        state.max_epochs = epochs.stop
        state.train_steps, state.validation_steps = length(train), length(validation)
        fire("on_start")
        self.bookmark.open(train)
        for state.epoch in epochs:
            state.phase, state.metrics = "train", {}
            fire("on_start_epoch")
            self._train(train)
            if state.stop_training:
                break
            if validation is not None:
                with _evaluating(state.model):
                    self._validate(validation, "validation")
            self._close_epoch()  # first, so that a checkpoint saved in either hook resumes with the next one
            fire("on_end_epoch")
            fire("on_checkpoint")
            if state.stop_training:
                break

    def evaluate(self, data: Iterable[Any], phase: Phase) -> None:
        """Run an epoch of validation or test data alone."""
        self.hooks.fire("on_start")
        self.hooks.fire("on_start_epoch")
        with _evaluating(self.state.model):
            self._validate(data, phase)
            self.hooks.fire("on_end_epoch")  # the mode is how torchbearer's schedulers know not to step

    def _train(self, data: Iterable[Any]) -> None:
        state, bookmark = self.state, self.bookmark
        state.steps = state.train_steps
        state.model.train()
        if not bookmark.batches:
            self.meter.reset()
        self.hooks.fire("on_start_training")
        batches = bookmark.remaining(data)
        # A window is loaded whole, so that a short last one is known to be short and no stop splits one.
        while not state.stop_training and (window := list(islice(batches, self.accumulate))):
            self._train_window([to_device(batch, state.device) for batch in window])
        if not bookmark.batches and not state.stop_training:
            raise ValueError(f"The training data has no batches in epoch {state.epoch}.")
        self.meter.finish()
        self.hooks.fire("on_end_training")

    def _train_window(self, batches: list[Any]) -> None:
        state, bookmark, guard = self.state, self.bookmark, self.state.guard
        self.window = window = range(bookmark.batches, bookmark.batches + len(batches))
        state.step, state.skipped = bookmark.steps, False
        bookmark.steps += 1
        for index, batch in enumerate(batches, window.start):
            self.guarding.batch_started(batch, partial(self.step.replay, index))
            self._train_batch(batch, index)
            if index != window[-1]:
                self.hooks.fire("on_step_training")
            if self.guarding.batch_ended(closes_window=index == window[-1]):
                break
        state.skipped = state.skipped or bool(guard and guard.skipped)
        self.meter.close_window(keep=not state.skipped)
        # The last batch's hook waits until the guard is done, so that a checkpoint saved in it is exact.
        if state.batch_index == window[-1]:
            self.hooks.fire("on_step_training")
        self.guarding.raise_if_stopped()

    def _train_batch(self, batch: Any, index: int) -> None:
        state, step, window = self.state, self.step, self.window
        state.batch_index = index
        step.forward(batch, opens_window=index == window[0])
        step.backward(len(window), closes_window=index == window[-1])
        if index == window[-1]:
            # A bad loss goes to the guard even if a callback vetoed it, to be undone, explained and recorded.
            step.update(withhold=state.skipped and not (state.guard and self.meter.holds_bad_loss()))
        self.meter.record()
        self.bookmark.batches += 1

    def _validate(self, data: Iterable[Any], phase: Phase) -> None:
        state, fire = self.state, self.hooks.fire
        state.phase, state.steps, state.last_batch, state.skipped = phase, length(data), None, False
        meter = Meter(self.metrics, state, prefix="test_" if phase == "test" else "val_")
        fire("on_start_validation")
        for state.batch_index, batch in enumerate(data):
            self.step.forward(to_device(batch, state.device))
            meter.record()
            meter.close_window()
            fire("on_step_validation")
            if state.stop_training:
                break
        if state.last_batch is None:
            raise ValueError(f"The {phase} data has no batches.")
        meter.finish()
        fire("on_end_validation")

    def _close_epoch(self) -> None:
        state = self.state
        loss = state.metrics.get("val_loss", state.metrics.get("loss"))
        if isinstance(state.scheduler, ReduceLROnPlateau) and loss is not None:
            state.scheduler.step(loss)
        state.history.append(state.metrics)
        self.bookmark.batches, self.window = 0, range(0)


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:  # parents come first, so each child has the last word on itself
            module.train(training)
