"""When to take snapshots, which to keep, and which to go back to."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from surefoot._detect import Detector
from surefoot._options import Options
from surefoot._records import Rollback, RootCause, StepMetrics
from surefoot._recovery.lr_backoff import LRBackoff
from surefoot._recovery.run_state import RunState, Snapshot
from surefoot._recovery.schedule_catch_up import ScheduleCatchUp
from surefoot._recovery.stores import DiskSnapshotStore, InMemorySnapshotStore
from surefoot._recovery.strategy import MARGIN_STEPS, RollbackAttempts, RollbackReason, Strategy, choose_strategy
from surefoot._state.components import TrainingComponents
from surefoot._state.rng import RNGState

logger = logging.getLogger("surefoot")

_MAX_SNAPSHOTS = 6
# The oldest snapshot goes once the next is this many intervals old.
_REACH_INTERVALS = 16
# Where a divergence is not rolled back, it puts off a snapshot for no more than this many intervals.
_PATIENCE_INTERVALS = 2


@dataclass(frozen=True, kw_only=True)
class RollbackPlan:
    """What a rollback would do. Every rank has the same plan."""

    onset: int
    #: The step of the snapshot to restore, or None if none can be.
    snapshot_step: int | None
    #: Whether training can go on afterwards. If not, the snapshot is still restored before the stop.
    can_continue: bool
    #: Why it cannot, as a sentence.
    why_not: str
    strategy: Strategy = field(repr=False)
    snapshot: Snapshot | None = field(repr=False, compare=False)


class Recovery:
    """Keeps snapshots and rolls back. All ranks call each method together."""

    def __init__(
        self, components: TrainingComponents, options: Options, detector: Detector, lr_backoff: LRBackoff
    ) -> None:
        self._components, self._options, self._detector, self._lr_backoff = components, options, detector, lr_backoff
        self._state = RunState(components, detector)
        folder = options.snapshot_directory
        self._store = InMemorySnapshotStore() if folder is None else DiskSnapshotStore(folder, components)
        #: Whether the snapshots in the store are known to be this run's.
        self._owns_store = False
        self._attempts = RollbackAttempts()
        self._due = 0
        #: The structure of the run at the last snapshot.
        self._structure = self._state.structure()
        self._catch_up = ScheduleCatchUp(components)
        #: The step at which the detector was last reset, which going back to an older snapshot must not undo.
        self.reset_at = -1
        self._budget_is_checked = False
        self._check_budget()

    def close(self) -> None:
        self._state.averages.close()

    def snapshot_if_due(self, step: int, guard_state: Callable[[], dict[str, Any]]) -> None:
        """Call before each step. `guard_state()` goes with a snapshot on disk, for `restore_latest`."""
        self._state.averages.step = step
        self._catch_up.before_step()
        if not self._budget_is_checked and self._state.has_optimizer_state():
            self._check_budget()
        structure, every = self._state.structure(), self._options.snapshot_every
        if (step < self._due and structure == self._structure) or self._state.has_lazy_parameters():
            return
        patient = self._options.on_divergence == "rollback" or step < self._due + _PATIENCE_INTERVALS * every
        if self._detector.unsettled and patient:
            return
        if not self._owns_store and any(self._gather(self._store.steps())):
            raise ValueError(
                f"{self._options.snapshot_directory} holds the snapshots of an earlier run. To carry that run on, "
                "call guard.restore_latest() or guard.load_state_dict(); otherwise empty it or name another."
            )
        self._owns_store, self._structure = True, structure
        self._due = (step // every + 1) * every
        self._take_snapshot(step, guard_state)

    def _take_snapshot(self, step: int, guard_state: Callable[[], dict[str, Any]]) -> None:
        budget = self._options.max_snapshot_bytes
        for snapshot in self._state.read():
            if (size := self._bytes_of(snapshot)) <= budget:
                break
        else:
            logger.warning("No snapshot was taken at step %d: %s", step, self._over_budget(size))
            return
        room = min(budget // size, _MAX_SNAPSHOTS)
        if room == 1 and not all(self._gather(self._state.is_finite(snapshot))):  # it would replace the only good one
            return
        snapshot["step"] = step
        if isinstance(self._store, DiskSnapshotStore):
            snapshot["guard"] = guard_state()
        held = self._store.steps()
        kept = thin([*(earlier for earlier in held if earlier < step), step], room, self._options.snapshot_every)
        self._store.put(step, snapshot, evict=[earlier for earlier in held if earlier not in kept])
        self._state.averages.forget_before(min(self._store.steps(), default=step))

    def _check_budget(self) -> None:
        """Refuse a budget with no room for one snapshot: at once, and again when the optimizer's state exists."""
        self._budget_is_checked = self._state.has_optimizer_state()
        if (size := self._bytes_of(None)) > self._options.max_snapshot_bytes:
            raise ValueError(self._over_budget(size))

    def _bytes_of(self, snapshot: Snapshot | None) -> int:
        return max(self._gather(self._store.bytes_of(self._state.with_state_to_come(snapshot))))

    def _over_budget(self, size: int) -> str:
        return (
            f"one snapshot takes {size:,} bytes with the optimizer's state, and max_snapshot_bytes is "
            f"{self._options.max_snapshot_bytes:,}. Raise it, and set snapshot_directory if memory is short."
        )

    def plan(
        self,
        step: int,
        onset: int,
        reason: RollbackReason,
        history: Sequence[StepMetrics],
        root_cause: RootCause | None,
        helps: Rollback,
    ) -> RollbackPlan:
        """Work out how to go back to before `onset`, without changing the run."""
        strategy = choose_strategy(
            self._attempts,
            self._lr_backoff.limits,
            step=step,
            onset=onset,
            reason=reason,
            history=history,
            root_cause=root_cause,
            helps=helps,
            max_rollbacks=self._options.max_rollbacks,
        )
        steps, onset = self._common_steps(), strategy.onset
        preferred = [held for held in reversed(steps) if held <= strategy.latest]
        snapshot, mismatch = self._first_usable(preferred + [held for held in steps if strategy.latest < held <= onset])
        if mismatch and not snapshot:  # trouble that a change to the model began can seem to be a little older
            snapshot, _ = self._first_usable([held for held in steps if onset < held <= onset + MARGIN_STEPS])
        why_not = strategy.why_stop
        if not snapshot:
            why_not = f"{why_not} {mismatch or 'There is no good snapshot from before it to go back to.'}".strip()
        return RollbackPlan(
            onset=onset,
            snapshot_step=snapshot["step"] if snapshot else None,
            can_continue=not why_not,
            why_not=why_not,
            strategy=strategy,
            snapshot=snapshot,
        )

    def roll_back(self, plan: RollbackPlan) -> str:
        """Carry out a plan, and return the sentences that say what was done. They begin with `plan.why_not`."""
        if plan.snapshot is None:
            return plan.why_not
        strategy, restored = plan.strategy, plan.snapshot["step"]
        self._lr_backoff.release()  # inside `optimizer.step()`, a later release would overwrite what is restored
        rng_state = RNGState.capture()
        with self._catch_up.counting():
            exceptions = self._restore(plan.snapshot)
        self._store.drop([later for later in self._store.steps() if later > restored])
        if restored <= self.reset_at:
            self._detector.reset()
        if plan.can_continue:
            if not strategy.restores_rng:
                rng_state.restore()
            self._lr_backoff.limits = strategy.limits
            self._lr_backoff.warm_up_again()
            self._attempts = strategy.attempts.after_restoring(restored, self._options.snapshot_every)
            self._due = max(self._due, self._attempts.latest_step + self._options.rewarm_steps)
        sentences = [
            plan.why_not,
            f"The state from before step {self._components.shown(restored)} is restored.",
            *exceptions,
            strategy.remark,
        ]
        return " ".join(filter(None, sentences))

    def restore_latest(self) -> dict[str, Any] | None:
        """Restore the newest good snapshot on disk, and return the guard's state that went with it."""
        if not (steps := self._common_steps()):
            self._owns_store = True
            return None
        snapshot, _ = self._first_usable(steps[::-1])
        if snapshot is None:
            raise ValueError(f"none of the snapshots in {self._options.snapshot_directory} can be restored")
        for exception in self._restore(snapshot):
            logger.warning("%s", exception)
        return snapshot["guard"]

    def _restore(self, snapshot: Snapshot) -> list[str]:
        """Return what could not be restored on any rank, since only one may keep an EMA."""
        exceptions = self._gather(self._state.restore(snapshot))
        return list(dict.fromkeys(sentence for sentences in exceptions for sentence in sentences))

    def _first_usable(self, steps: list[int]) -> tuple[Snapshot | None, str]:
        """Return the first snapshot that is readable, fits and is finite, and a sentence if one did not fit."""
        sentence = ""
        for step in steps:
            try:
                snapshot = self._store.get(step)
            except ValueError as error:
                logger.warning("A snapshot is passed over: %s", error)
                continue
            mismatches = self._gather(self._state.mismatch(snapshot, same_schedulers=not self._owns_store))
            if mismatch := next(filter(None, mismatches), None):
                if not self._owns_store:
                    raise ValueError(f"the snapshot of step {step} is of another run: {mismatch}")
                shown = self._components.shown(step)
                sentence = sentence or f"The snapshot of step {shown} cannot be restored, because {mismatch}."
            elif all(self._gather(self._state.is_finite(snapshot))):
                return snapshot, sentence
        return None, sentence

    def _common_steps(self) -> list[int]:
        return sorted(set.intersection(*map(set, self._gather(self._store.steps()))))

    def _gather(self, value: Any) -> list[Any]:
        return list(self._components.ranks.gather(value).values())

    def state_dict(self) -> dict[str, Any]:
        state = {"due": self._due, "reset_at": self.reset_at, "episode": asdict(self._attempts)}
        return state | self._catch_up.state_dict()

    def load_state_dict(self, state: dict[str, Any] | None, step: int) -> None:
        """Carry on at `step`. Snapshots on disk from before it are this run's; those in memory may not be."""
        if isinstance(self._store, InMemorySnapshotStore):
            self._store.drop(self._store.steps())
        self._owns_store = True
        self.reset_at = state["reset_at"] if state else -1
        self._attempts = RollbackAttempts(**state["episode"]) if state else RollbackAttempts()
        self._catch_up.load_state_dict(state or {})
        self._due = state["due"] if state and any(held <= step for held in self._store.steps()) else step


def thin(steps: list[int], room: int, every: int) -> list[int]:
    """Choose the snapshots to keep, with gaps that grow with age, since slow trouble began long ago."""
    steps = list(steps)
    while len(steps) > room:
        if room < 4 or steps[-1] - steps[1] >= _REACH_INTERVALS * every:
            del steps[0]
        else:
            middle = range(1, len(steps) - 2)
            del steps[min(middle, key=lambda i: (steps[i + 1] - steps[i - 1]) / (steps[-1] - steps[i]))]
    return steps
