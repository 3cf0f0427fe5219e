"""Everything that it takes to make a step never have happened."""

from typing import Any

from torch.optim import Optimizer

from surefoot._guard.copies import SavedUpdate, group_settings, restore_group_settings, restore_schedulers
from surefoot._guard.run import Run
from surefoot._tensors.randomness import RandomState
from surefoot._tensors.trees import clone_tree


class Undo:
    """The state at the start of a step. Parameters are not copied unless `save_update` asks for it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._updates: dict[Optimizer, SavedUpdate] = {}
        self._random_state: RandomState | None = None
        self._schedulers: list[dict[str, Any]] = []
        self._settings: list[list[dict[str, Any]]] = []
        self._scaler: dict[str, Any] | None = None

    def mark(self, random_state: RandomState | None) -> None:
        """Make this the point to return to."""
        self.forget_updates()
        self._run.buffers.save()
        self._random_state, self._scaler = random_state, None
        if self._run.schedulers:
            self._schedulers = [clone_tree(scheduler.state_dict()) for scheduler in self._run.schedulers]
            self._settings = [group_settings(optimizer) for optimizer in self._run.optimizers]

    def save_update(self, optimizer: Optimizer, device: str | None = None) -> None:
        if optimizer not in self._updates:
            self._updates[optimizer] = SavedUpdate(optimizer, device)

    def covers(self, optimizer: Optimizer) -> bool:
        return optimizer in self._updates

    def forget_updates(self) -> None:
        self._updates.clear()

    def hold_scaler(self) -> None:
        """Add the scaler to the mark, before the loop updates it. That syncs, so it waits for a fault."""
        if self._run.scaler and self._scaler is None:
            self._scaler = self._run.scaler.state_dict()

    def restore_model(self) -> None:
        """Put back the buffers and the saved updates, as soon as a fault is known."""
        self.hold_scaler()
        for update in reversed(self._updates.values()):
            update.restore()
        self._run.buffers.restore()

    def restore_spoilt(self) -> None:
        """Put back what is needed when it is not known where the step began, so that the copy may be stale."""
        for update in self._updates.values():
            update.restore()
        self._run.buffers.restore(spoilt_only=True)
        self._run.drop_gradients()

    def restore_all(self, *, generators: bool) -> None:
        """Put back the rest too, once the loop has stepped its scheduler and scaler."""
        run = self._run
        self.restore_model()
        run.drop_gradients()
        run.parallel.forget_first_step()
        restore_schedulers(run.schedulers, self._schedulers)
        for optimizer, settings in zip(run.optimizers, self._settings, strict=False):
            restore_group_settings(optimizer, settings)
        if run.scaler and self._scaler:
            run.scaler.load_state_dict(self._scaler)
        if generators and self._random_state:
            self._random_state.restore()
