"""The guard's public face."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence, Sized
from dataclasses import fields
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot._alerts.outbox import checked_urls
from surefoot._guard.controller import StepController
from surefoot._guard.hooks import Hooks
from surefoot._guard.loops import SizedWatch, Watch, guarded_step
from surefoot._incidents import Incident
from surefoot._options import Folder, OnDivergence, OnFault, OnSpike, Options, Urls
from surefoot._recording import recorder
from surefoot._records.root_cause import RootCauseKind
from surefoot._state.components import TrainingComponents
from surefoot._state.modules import Models
from surefoot._tensors.losses import require_loss_fn

T = TypeVar("T")

#: Each is told of every new guard.
observers: list[Callable[[Hooks], None]] = []
#: The guard through which the program sees each set of hooks, by their id.
_guards: "WeakValueDictionary[int, Guard]" = WeakValueDictionary()


class Guard:
    """Keeps NaN and infinity out of a model while it trains, and says where they came from.

    Building it is enough: it finds the loss, the scaler, the schedulers and gradient accumulation by itself, and it
    records each step so that it can replay a bad one. It stays on until `close`, or until the optimizer is freed.

    On an accelerator a healthy step costs one host sync with SGD, Adam or AdamW and two with other optimizers, and
    as many small collectives when there are several ranks.

    Args:
        model: A module, or a list or dict of them; None for an optimizer over bare tensors.
        optimizer: An optimizer, or a list of them.
        on_fault: "stop" raises `TrainingDiverged` at any NaN or infinity. "skip" skips a step that would leave one
            in the model or the optimizer, and stops after too many. "rollback" skips, then goes back to a
            snapshot, then stops.
        on_divergence: For a loss that rises and stays high: "warn", "stop", "rollback" or "ignore".
        on_spike: For a step whose finite loss or gradient is far enough out to do harm: "warn" or "skip".
        drop_samples: With "skip" or "rollback", leave out the samples that spoil a step, and apply the rest.
        ignore: The kinds of warning that are known to be intended, as in `RootCause.kind`.
        on_incident: A function that is called with each `Incident`, on the rank that logs it. It must not use
            a collective.
        notify: Apprise URLs that get an alert for each new kind of incident; by default those in SUREFOOT_NOTIFY.
        record: False turns the recording off. Updates are still checked and skipped.
        scheduler: The schedulers that `step` steps, and any that is not a torch `LRScheduler`.
        scaler: The `GradScaler` that `step` uses.
        extra_state: Objects with `state_dict` and `load_state_dict`, such as an EMA, that a rollback also restores.
        directory: Where incidents are saved; None saves nothing.
        save_batch: False keeps the batch's values out of saved incidents.
        max_incidents, max_incident_bytes: Bounds on what this guard saves.
        replays: How many faults of each kind are replayed until their samples are confirmed. Later ones are
            replayed once. 0 never replays a step.
        max_consecutive_skips: How many steps in a row may be skipped.
        max_skip_share: The share of the last 100 steps that may be skipped, and of recent samples that may be dropped.
        min_scale: An overflow at or below this loss scale is a fault.
        max_rollbacks: The most rollbacks for one divergence or one run of faults.
        rewarm_steps: The length of the learning rate's warm-up after a rollback.
        snapshot_every: Steps between snapshots, which are taken only if a policy is "rollback".
        snapshot_directory: Keeps snapshots there and not in CPU memory. One folder per run.
        max_snapshot_bytes: The budget for all of one rank's snapshots.
        process_group: The ranks that train this model; by default DDP's group, or all ranks.
    """

    def __init__(
        self,
        model: Models | None,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        on_fault: OnFault = "stop",
        on_divergence: OnDivergence = "warn",
        on_spike: OnSpike = "warn",
        drop_samples: bool = False,
        ignore: Collection[RootCauseKind] = (),
        on_incident: Callable[[Incident], object] | None = None,
        notify: Urls | None = None,
        record: bool = True,
        scheduler: Any = None,
        scaler: torch.amp.GradScaler | None = None,
        extra_state: Any = (),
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
        arguments = locals()
        options = Options(**{option.name: arguments[option.name] for option in fields(Options)})
        with recorder.paused():
            components = TrainingComponents(model, optimizer, scheduler, scaler, process_group, extra_state)
            controller = StepController(components, options)
        self._hold(Hooks(controller))
        for observer in observers:
            observer(self._hooks)

    def _hold(self, hooks: Hooks) -> None:
        """The hooks work without this object, and only it keeps the optimizers and schedulers alive."""
        self._hooks, self._controller, components = hooks, hooks.controller, hooks.controller.components
        self._held = components.optimizers, components.given_schedulers
        _guards[id(hooks)] = self

    @property
    def incidents(self) -> list[Incident]:
        """The faults, divergences, spikes and warnings so far, oldest first; at most 1,000."""
        return self._controller.state.log.incidents

    @property
    def counts(self) -> dict[str, int]:
        """How many steps, faults, skips, rollbacks, divergences, spikes and dropped samples there have been."""
        return dict(self._controller.state.log.counts)

    @property
    def bad_samples(self) -> dict[int, int]:
        """How many steps each row of the dataset has spoiled, by its dataset index."""
        return dict(self._controller.state.log.bad_samples.counts)

    @property
    def healthy(self) -> bool:
        """False during skips, after a large spike and while the loss rises. Test it before overwriting a checkpoint."""
        return self._controller.state.healthy

    @property
    def replaying(self) -> bool:
        """Whether the guard is running the model or the loss function again, to explain a step."""
        return self._controller.replaying

    @property
    def skipped(self) -> bool:
        """Whether the current step is being skipped. It is settled once `optimizer.step()` has returned."""
        return self._controller.skipped

    @property
    def lr_scale(self) -> float:
        """What the scheduled learning rate is multiplied by in the next update; below 1 after a rollback."""
        return self._controller.state.lr_backoff.factor

    def watch(self, iterable: Iterable[T]) -> Iterable[T]:
        """Yield each item of a loader once, and make each iteration that calls an optimizer one step.

        A skip then drops all updates of the iteration, and rewinds the RNG state if the fault lies in the batch.
        """
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"watch takes a loader or another iterable, not {type(iterable).__name__}")
        return (SizedWatch if isinstance(iterable, Sized) else Watch)(self._controller, iterable)

    def observe(self, loss: Any = None, **metrics: Any) -> None:
        """Add the loss, and any named metrics, to what is checked before the next update. Does not sync."""
        if loss is not None:
            self._controller.passes.observed("loss", loss)
        for name, value in metrics.items():
            self._controller.passes.observed(name, value)

    def step(self, batch: T, loss_fn: Callable[[Any, T], Tensor], *, max_grad_norm: float | None = None) -> Tensor:
        """Run one whole step, with the guard's scaler and schedulers, and return its detached loss.

        `loss_fn(model, batch)` returns the loss. After a fault it is called again, as often as it takes to
        confirm the samples. A `ReduceLROnPlateau` is left for the caller to step.
        """
        require_loss_fn(loss_fn)
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, not {max_grad_norm!r}")
        return guarded_step(self._controller, batch, loss_fn, max_grad_norm)

    def reset_detector(self) -> None:
        """Forget what a normal loss is. Call it on every rank when the data or the objective changes."""
        self._controller.state.forget_normal_levels()

    def restore_latest(self) -> int | None:
        """Carry on a killed run from the newest snapshot in `snapshot_directory`, the guard's state included.

        Returns the step that comes next, or None if there is no snapshot.
        """
        return self._controller.restore_latest()

    def state_dict(self) -> dict[str, Any]:
        """Return the counts, incidents, detector and rollback state as plain values; not the snapshots."""
        return self._controller.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from a `state_dict`."""
        self._controller.load_state_dict(state)

    def close(self) -> None:
        """Remove the guard's hooks. Its incidents and state stay readable."""
        self._hooks.close()

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and not self._controller.closed:
            self._controller.errors.ends_run(error)
        self.close()
        if error is None:  # a stop cannot be raised from a loop that was left by `break`
            self._controller.state.raise_if_stopped()

    def __repr__(self) -> str:
        controller, counts = self._controller, self.counts
        status = f"{counts['steps']} steps, {counts['skips']} skipped, {counts['rollbacks']} rolled back"
        if controller.warnings.never_stepped:
            status = "has not seen its optimizer step"
        return f"<Guard on_fault={controller.options.on_fault!r}: {status}{', closed' * controller.closed}>"


def attach(model: Models | None, optimizer: Any, **options: Any) -> tuple[Guard, StepController]:
    """Build a guard for an adapter, with the controller to which the adapter reports its events."""
    guard = Guard(model, optimizer, **options)
    return guard, guard._controller


def guard_of(hooks: Hooks) -> Guard:
    """Return the guard that has these hooks, or a new object for it if the program has kept none."""
    if (guard := _guards.get(id(hooks))) is None:
        guard = Guard.__new__(Guard)
        guard._hold(hooks)
    return guard


def check_options(owner: str, options: dict[str, Any]) -> None:
    """Check options as `Guard` will, before there is a model to give it."""
    parameters = inspect.signature(Guard).parameters.values()
    defaults = {option.name: option.default for option in parameters if option.kind is option.KEYWORD_ONLY}
    if unknown := sorted(options.keys() - defaults.keys()):
        raise TypeError(f"{owner} has no option {unknown[0]!r}. It takes {', '.join(defaults)}.")
    Options(**{option.name: options.get(option.name, defaults[option.name]) for option in fields(Options)})
    checked_urls(options.get("notify"))
