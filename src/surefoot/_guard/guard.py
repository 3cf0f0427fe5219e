"""The guard's public face."""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot._guard.drivers import SizedWatch, Watch, guarded_step
from surefoot._guard.engine import Engine
from surefoot._guard.options import Folder, OnDivergence, OnFault, Options
from surefoot._guard.run import Run
from surefoot._incidents import Incident
from surefoot._tensors.losses import require_loss_fn
from surefoot._tensors.unwrapped import Models

T = TypeVar("T")


class Guard:
    """Keeps NaN and infinity out of a model while it trains, and says where they came from.

    It hooks the optimizer until `close`. On an accelerator a healthy step costs one host sync with SGD, Adam
    or AdamW and two with other optimizers, and as many small collectives when there are several ranks.

    Args:
        model: A module, or a list or dict of them.
        optimizer: An optimizer, or a list of them. Each step of LBFGS, and of optimizers that take turns as
            in a GAN, is preceded by a copy of their parameters and state, without which it could not be skipped.
        on_fault: For NaN or infinity. "stop" raises `TrainingDiverged`. "skip" drops the step, and stops after
            too many. "rollback" skips, then goes back to a snapshot, then stops.
        on_divergence: For a finite loss that has lost its progress: "warn", "stop", "rollback" or "ignore".
        scheduler: The schedulers that a skipped step must not advance.
        scaler: The loop's `GradScaler`, whose routine overflows are no fault.
        directory: Where incidents are saved; None saves nothing.
        save_batch: False keeps the batch's values out of saved incidents.
        max_incidents, max_incident_bytes: Bounds on what this guard saves.
        replays: How many faults are repeated to explain them. 0 never repeats a step.
        max_consecutive_skips: How many steps in a row may be skipped.
        max_skip_share: The share of the last 100 steps that may be skipped.
        min_scale: An overflow at or below this loss scale is a fault.
        max_rollbacks: How many rollbacks one bout of trouble may take.
        rewarm_steps: The length of the learning rate's warm-up after a rollback.
        snapshot_every: Steps between snapshots, which are taken only if a policy is "rollback".
        snapshot_directory: Keeps snapshots there and not in CPU memory. One folder per run.
        max_snapshot_bytes: The budget for all of one rank's snapshots.
        process_group: The ranks that train this model; by default DDP's group, or all ranks.
    """

    def __init__(
        self,
        model: Models,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        on_fault: OnFault = "stop",
        on_divergence: OnDivergence = "warn",
        scheduler: Any = None,
        scaler: torch.amp.GradScaler | None = None,
        directory: Folder | None = "incidents",
        save_batch: bool = True,
        max_incidents: int = 50,
        max_incident_bytes: int = 2 * 2**30,
        replays: int = 5,
        max_consecutive_skips: int = 10,
        max_skip_share: float = 0.25,
        min_scale: float = 1.0,
        max_rollbacks: int = 5,
        rewarm_steps: int = 50,
        snapshot_every: int = 100,
        snapshot_directory: Folder | None = None,
        max_snapshot_bytes: int = 16 * 2**30,
        process_group: Any = None,
    ) -> None:
        self._options = Options(
            on_fault=on_fault,
            on_divergence=on_divergence,
            directory=directory,
            save_batch=save_batch,
            max_incidents=max_incidents,
            max_incident_bytes=max_incident_bytes,
            replays=replays,
            max_consecutive_skips=max_consecutive_skips,
            max_skip_share=max_skip_share,
            min_scale=min_scale,
            max_rollbacks=max_rollbacks,
            rewarm_steps=rewarm_steps,
            snapshot_every=snapshot_every,
            snapshot_directory=snapshot_directory,
            max_snapshot_bytes=max_snapshot_bytes,
        )
        self._engine = Engine(Run(model, optimizer, scheduler, scaler, process_group), self._options)

    @property
    def incidents(self) -> list[Incident]:
        """The faults, divergences and spikes so far, oldest first; at most 1,000."""
        return self._engine.verdicts.journal.incidents

    @property
    def counts(self) -> dict[str, int]:
        """How many steps, faults, skips, rollbacks, divergences and spikes there have been."""
        return dict(self._engine.verdicts.journal.counts)

    @property
    def replaying(self) -> bool:
        """Whether this iteration is the repeat of a faulty one."""
        return self._engine.replaying

    @property
    def skipped(self) -> bool:
        """Whether the current step is being dropped. It is settled once `optimizer.step()` has returned."""
        return self._engine.skipped

    @property
    def lr_scale(self) -> float:
        """What the scheduled learning rate is multiplied by in the next update; below 1 after a rollback."""
        return self._engine.verdicts.rate.factor

    def watch(self, iterable: Iterable[T]) -> Iterable[T]:
        """Yield the items of a loader, guarding the loop's body.

        After each of the first few faults it yields the faulty item once more, with `replaying` set and the
        update withheld. To number the batches, watch `enumerate(loader)`: the number then repeats too.
        """
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"watch takes a loader or another iterable, not {type(iterable).__name__}")
        return (SizedWatch if isinstance(iterable, Sized) else Watch)(self._engine, iterable)

    def observe(self, loss: Any = None, **metrics: Any) -> None:
        """Add the loss, and any named metrics, to what is checked before the next update. Does not sync."""
        if loss is not None:
            self._engine.observe("loss", loss)
        for name, value in metrics.items():
            self._engine.observe(name, value)

    def step(self, batch: T, loss_fn: Callable[[Any, T], Tensor], *, max_grad_norm: float | None = None) -> Tensor:
        """Run one whole step, with the guard's scaler and schedulers, and return its detached loss.

        `loss_fn(model, batch)` returns the loss. After a fault it is called again, as often as it takes to
        confirm the samples. A `ReduceLROnPlateau` is left for the caller to step.
        """
        require_loss_fn(loss_fn)
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, not {max_grad_norm!r}")
        return guarded_step(self._engine, batch, loss_fn, max_grad_norm)

    def reset_detector(self) -> None:
        """Forget what a normal loss is. Call it on every rank when the data or the objective changes."""
        self._engine.verdicts.reset_detector()

    def restore_latest(self) -> int | None:
        """Carry on a killed run from the newest snapshot in `snapshot_directory`, the guard's state included.

        Returns the step that comes next, or None if there is no snapshot.
        """
        if self._options.snapshot_directory is None:
            raise ValueError("restore_latest needs a guard with a snapshot_directory")
        return self._engine.verdicts.restore_latest()

    def state_dict(self) -> dict[str, Any]:
        """Return the counts, incidents, detector and rollback state as plain values; not the snapshots."""
        return self._engine.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from a `state_dict`."""
        self._engine.abandon()
        self._engine.verdicts.load_state_dict(state)

    def close(self) -> None:
        """Remove the guard's hooks. Its incidents and state stay readable."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        self.close()
        if exception_type is None:  # a stop cannot be raised from a loop that was left by `break`
            self._engine.verdicts.raise_if_stopped()

    def __repr__(self) -> str:
        counts = self.counts
        status = f"{counts['steps']} steps, {counts['skips']} skipped, {counts['rollbacks']} rolled back"
        if self._engine.reminders.never_stepped:
            status = "has not seen its optimizer step"
        return f"<Guard on_fault={self._options.on_fault!r}: {status}{', closed' * self._engine.closed}>"
