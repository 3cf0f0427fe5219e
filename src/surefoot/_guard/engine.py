"""The life of a step, which `watch`, `step` and the integrations all drive.

A driver calls `begin` for each item, lets the loop run, and calls `end`. If that returns True, it may explain
the fault with `repeat` or `explain`. Then it calls `conclude`. When the data runs out, `finish` takes the
place of `end`. If the loop is left early, the driver calls `abandon`.
"""

import weakref
from collections.abc import Callable, Generator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surefoot._guard.early_scan import EarlyScan
from surefoot._guard.evidence import parameters_of
from surefoot._guard.explaining import Replay
from surefoot._guard.gate import Gate
from surefoot._guard.hooks import Hooks
from surefoot._guard.kept_batch import KeptBatch
from surefoot._guard.options import Options
from surefoot._guard.reminders import Reminders
from surefoot._guard.run import Run
from surefoot._guard.undo import Undo
from surefoot._guard.values import total_of
from surefoot._guard.verdicts import Verdicts
from surefoot._guard.window import Item, Window
from surefoot._tensors.randomness import RandomState

# A window is judged and closed after this many items, even if no optimizer has stepped.
_MAX_WINDOW_ITEMS = 1024

# By the id of each optimizer, so that rerunning a notebook cell does not leave two guards on one.
_ENGINES: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()


class Engine:
    """Follows a loop: opens a window per step, has the gate judge it, and hands the result to `Verdicts`."""

    def __init__(self, run: Run, options: Options) -> None:
        self.run, self._options = run, options
        self.verdicts = Verdicts(run, options)
        self.reminders = Reminders(run, options)
        self._undo = Undo(run)
        self._undo.mark(None)

        self._window: Window | None = None
        self._replay: Replay | None = None
        self._in_item = False
        #: Whether the loop writes to its batches. Until the first has shown that it does not, they are cloned.
        self._edits_batches: bool | None = None
        #: The latest item, by which a driver can tell whether another has taken over since.
        self.item: Item | None = None
        self.skipped = self.closed = False

        for optimizer in run.optimizers:
            if earlier := _ENGINES.get(id(optimizer)):
                earlier.close()
            _ENGINES[id(optimizer)] = self
        self._early_scan = EarlyScan(run, self._running_window)
        self._gate = Gate(run, options, self._undo, self._early_scan)
        self._hooks = Hooks(run, self)

    @property
    def replaying(self) -> bool:
        return self._replay is not None

    @property
    def window(self) -> Window | None:
        """The step that is open, for a driver to read."""
        return self._window

    # What a driver calls.

    def begin(self, item: Any, *, numbered: bool = False) -> None:
        """Start an iteration, once its item has been fetched. A `numbered` item comes from `enumerate`."""
        if self.closed:
            raise RuntimeError("this guard is closed, or a newer one has taken over its optimizer")
        if self._in_item or self._replay:
            self.abandon()
        self._judge_stray_values()
        if self._window is None:
            self.verdicts.prepare_step()
        random_state = RandomState.capture()
        if self._window is None:
            self._early_scan.follow_parameters()
            self._undo.mark(random_state)
            self._window = Window()
        self.item = Item(KeptBatch(item, random_state, clone=self._edits_batches is not False, numbered=numbered))
        self._window.items.append(self.item)
        self._in_item, self.skipped = True, self._window.fault is not None
        self.reminders.count_item()

    def observe(self, name: str, value: Any) -> None:
        if self._replay:
            self._replay.observe(name, value)
        elif not self.closed:
            window = self._open_window()
            window.note_evidence().values.append((name, total_of(name, value)))

    def end(self) -> bool:
        """Finish an iteration. Return whether it finished a faulty step that is worth repeating."""
        window = self._window
        if window is None or not self._in_item:
            return False
        self._in_item = False
        self.verdicts.rate.release()
        if not self._edits_batches and (batch := window.items[-1].batch):
            self._edits_batches = batch.edited()
        if window.reached:
            window.over = True
            if window.unjudged and self.run.ranks.size == 1:
                self._judge(window)
            elif window.unjudged and not window.fault:
                self.reminders.observed_too_late()
        else:
            self._end_micro_batch(window)
        return window.over and self._prepare_replay(window)

    def finish(self) -> bool:
        """Judge what is left if the data has run out in the middle of a window. Returns what `end` does."""
        self.reminders.check_optimizers()
        window = self._window
        if window is None or window.loose:
            return False
        window.over = True
        self._judge(window)
        return self._prepare_replay(window)

    def interrupt(self) -> None:
        """Leave the model clean between two micro-batches, where a framework validates or saves. Needs all ranks."""
        window = self._window
        if window and not (window.loose or self._in_item):
            self._judge(window)
            if window.fault:
                self._undo.restore_model()

    def repeat(self) -> Generator[Any, None, None]:
        """Yield the faulty item for the loop to run once more, traced and with its update withheld."""
        replay = self._start_replay()
        yield from replay.repeat()
        if self._replay is replay:
            self._end_replay(together=True)

    def explain(self, loss_fn: Callable[[Any], Tensor]) -> None:
        """Explain the fault by calling `loss_fn(batch)`, for a loop whose body cannot be repeated."""
        self._start_replay().call(loss_fn)
        self._end_replay(together=True)

    def conclude(self) -> None:
        """Act on the step if it is over. Raises `TrainingDiverged` if the policy says to stop."""
        self._close_window(together=True)
        self.verdicts.raise_if_stopped()

    def abandon(self) -> None:
        """Wind up after the loop was left early, which other ranks may not have done. A stop is raised later."""
        window = self._window
        if window is None or window.loose:
            return
        if self._replay:
            self._end_replay(together=False)
        elif window.reached or self.run.ranks.size == 1:
            self.end()
        self._in_item = False
        self.verdicts.rate.release()
        if window.fault:
            window.over = True
            self._put_back()
        self._close_window(together=self.run.ranks.size == 1 or not window.fault)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._hooks.remove()
            self._early_scan.close()
            self.abandon()
            self._judge_stray_values()
            self.reminders.check_optimizers()

    def state_dict(self) -> dict[str, Any]:
        """Return the state. Called in the loop's body after the update, it counts that step as done."""
        window = self._window
        if window and window.reached and not window.concluded:
            return self.verdicts.state_after(window)
        return self.verdicts.state_dict()

    # What the hooks call.

    def imply_loss(self, loss: Any) -> None:
        if not self._replay and isinstance(loss, (Tensor, float)):
            self._open_window().note_evidence().implied_losses.append(total_of("loss", loss))

    def _running_window(self) -> Window | None:
        return self._window if self._in_item else None

    def enter_update(self, optimizer: Optimizer) -> None:
        self.reminders.note_step(optimizer)
        if self._open_window().loose:  # no driver has begun this step
            self.verdicts.prepare_step()
        self._gate.prepare(optimizer)
        self.verdicts.rate.apply(optimizer)

    def judge_update(self, optimizer: Optimizer, overflow: bool = False) -> bool:
        """Return whether the update may go ahead, and withhold it if not."""
        window = self._open_window()
        if self._replay:
            self._replay.reach(optimizer)
        else:
            self._judge(window, optimizer, overflow)
        if window.fault:
            for parameter in parameters_of(optimizer):
                parameter.grad = None  # zeros would still let momentum and weight decay act
        return not window.fault

    def leave_update(self, optimizer: Optimizer) -> None:
        """Leave the model clean, or raise."""
        self.verdicts.rate.release()
        window = self._window
        if window is None:
            return
        self._gate.check_update(window, optimizer)
        self.reminders.note_update(window)
        fault = window.fault
        if fault:
            self.skipped = True
            self._undo.restore_spoilt() if window.loose else self._undo.restore_model()
        # Damage cannot wait for the end of the iteration, and a loose window has no end.
        if window.loose or (fault and fault.damaged and not window.concluded):
            self.verdicts.conclude(window, together=True)
            if window.loose:
                self._undo.mark(None)
                self._window = None
            else:  # the rest of the iteration must not move a state that has just been rolled back
                self._undo.mark(RandomState.capture())
                self._undo.hold_scaler()
            self.verdicts.raise_if_stopped()

    # The parts of those.

    def _open_window(self) -> Window:
        if self._window is None:
            self._window, self.skipped = Window([Item()], loose=True), False
        return self._window

    def _judge(self, window: Window, optimizer: Optimizer | None = None, overflow: bool = False) -> None:
        self._gate.judge(window, self.verdicts.step, optimizer, overflow)
        self.skipped = window.fault is not None

    def _judge_stray_values(self) -> None:
        """Check what was observed between two steps, as part of the earlier one."""
        window = self._window
        if window is None or not window.loose:
            return
        self._window = None
        if self.run.ranks.size > 1:
            self.reminders.observed_too_late()
            return
        self._undo.mark(None)  # what the loop has done to the buffers meanwhile is its own business
        self._gate.judge(window, self.verdicts.step)
        if window.fault:
            self.verdicts.conclude_late(window)

    def _end_micro_batch(self, window: Window) -> None:
        self._gate.note_micro_batch(window)
        nothing_accumulated = self.run.ranks.size == 1 and not window.gradients()
        window.over = nothing_accumulated or len(window.items) >= _MAX_WINDOW_ITEMS
        if window.over or self.run.reads_are_free():
            self._judge(window)
        if window.fault and self._options.on_fault == "stop":
            window.over = True

    def _prepare_replay(self, window: Window) -> bool:
        if (fault := window.fault) is None:
            return False
        if not window.concluded:
            self.reminders.note_fault(
                window, in_a_row=self.verdicts.tally.in_a_row > 1, lr_scale=self.verdicts.rate.factor
            )
            self._gate.check_other_parameters(fault)
        self._put_back()
        return fault.replayable and not fault.damaged and self.verdicts.replays_used < self._options.replays

    def _start_replay(self) -> Replay:
        assert self._window
        self.verdicts.replays_used += 1
        self._replay = Replay(self.run, self._window)
        return self._replay

    def _end_replay(self, *, together: bool) -> None:
        assert self._replay
        replay, self._replay = self._replay, None
        replay.finish_trace(complete=False)
        self._put_back()
        replay.report(together=together)

    def _put_back(self) -> None:
        # A step that draws its own data would draw the same bad data for ever, so the last skip in a row that
        # the limit allows leaves the generators where they are.
        last_chance = self.verdicts.tally.in_a_row + 1 == self._options.max_consecutive_skips > 5
        self._undo.restore_all(generators=not last_chance)

    def _close_window(self, *, together: bool) -> None:
        window = self._window
        if window is not None and window.over:
            self._window = None
            self._undo.forget_updates()
            if not window.concluded:
                self.verdicts.conclude(window, together=together)
