"""When to take snapshots, which to keep, and which to go back to."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from torch.nn.parameter import is_lazy

from surefoot._detect import Detector
from surefoot._guard import snapshot
from surefoot._guard.episode import Episode, Trouble
from surefoot._guard.evidence import state_tensors
from surefoot._guard.options import Options
from surefoot._guard.rate import RateLimiter, median_and_highest
from surefoot._guard.run import Run
from surefoot._guard.shelves import DiskShelf, MemoryShelf, Shelf
from surefoot._records import Reading
from surefoot._tensors.randomness import RandomState
from surefoot._tensors.scan import all_tensors_finite

logger = logging.getLogger("surefoot")

_MAX_SNAPSHOTS = 6
# The oldest snapshot goes once the next is this many intervals old.
_REACH_INTERVALS = 16
# Where a divergence is not rolled back, it puts off a snapshot for no more than this many intervals.
_PATIENCE_INTERVALS = 2


class Outcome(NamedTuple):
    onset: int
    #: The step of the snapshot that was restored, if there was a good one.
    restored_step: int | None
    can_go_on: bool
    sentence: str


class Recovery:
    """Keeps snapshots and rolls back. All ranks call each method together."""

    def __init__(self, run: Run, options: Options, detector: Detector, rate: RateLimiter) -> None:
        self._run, self._options, self._detector, self._rate = run, options, detector, rate
        folder = options.snapshot_directory
        self._shelf: Shelf = MemoryShelf() if folder is None else DiskShelf(folder, run)
        self._episode = Episode()
        self._due = 0
        #: The step at which the detector was last reset, which going back to an older snapshot must not undo.
        self.reset_at = -1
        #: Whether what is on the shelf is known to be this run's.
        self._owns_shelf = False
        if not self._has_lazy_parameters() and (problem := self._over_budget(self._live_state())):
            raise ValueError(problem)

    def snapshot_if_due(self, step: int, guard_state: Callable[[], dict[str, Any]]) -> None:
        """Take a snapshot of the state before `step`. `guard_state()` goes with it, for `restore_latest`."""
        every = self._options.snapshot_every
        if step < self._due or self._has_lazy_parameters():
            return
        patient = self._options.on_divergence == "rollback" or step < self._due + _PATIENCE_INTERVALS * every
        if self._detector.unsettled and patient:
            return
        if not self._owns_shelf and any(self._run.ranks.gather(self._shelf.steps()).values()):
            raise ValueError(
                f"{self._options.snapshot_directory} holds the snapshots of an earlier run. To carry that run on, "
                "call guard.restore_latest() or guard.load_state_dict(); otherwise empty it or name another."
            )
        self._owns_shelf = True
        self._due = (step // every + 1) * every
        state = self._live_state() | {"step": step}
        if problem := self._over_budget(state):
            logger.warning("No snapshot was taken at step %d: %s", step, problem)
            return
        if isinstance(self._shelf, DiskShelf):
            state["guard"] = guard_state()
        room = min(self._options.max_snapshot_bytes // snapshot.bytes_per_rank(state), _MAX_SNAPSHOTS)
        if room == 1 and not self._is_sound():  # it would take the place of the only good one
            return
        held = self._shelf.steps()
        kept = thin([*(earlier for earlier in held if earlier < step), step], room, every)
        self._shelf.put(step, state, evict=[earlier for earlier in held if earlier not in kept])

    def roll_back(self, step: int, onset: int, readings: Sequence[Reading], trouble: Trouble) -> Outcome:
        """Go back to before `onset`: further than last time, and at a lower rate, if the trouble has returned."""
        if step >= self._episode.over_at:
            before = median_and_highest(reading for reading in readings if reading.step < onset)
            self._episode = Episode(first_onset=onset, rates_before=before)
        plan = self._episode.plan(step, onset, trouble, self._options.max_rollbacks)
        random_state = RandomState.capture()
        state = self._restore_one_of(_by_preference(self._common_steps(), plan.latest, plan.onset))
        if state is None:
            return Outcome(plan.onset, None, False, "There is no good snapshot from before it to go back to.")
        restored: int = state["step"]
        self._shelf.drop([later for later in self._shelf.steps() if later > restored])
        if restored <= self.reset_at:
            self._detector.reset()
        sentence = f"The state from before step {restored} is restored."
        if plan.move == "stop":
            sentence = f"{self._episode.tries} rollbacks did not cure it (max_rollbacks). {sentence}"
            return Outcome(plan.onset, restored, False, sentence)

        if plan.move != "first":
            random_state.restore()  # a loop that samples its batches would otherwise meet the same ones yet again
        if plan.move == "wait":
            sentence += " The loss has been high on every batch since the last rollback, so the data may be bad."
        elif plan.move == "go further" and not (plan.unbroken and trouble == "skips"):  # those made no update
            blame_rate = trouble == "divergence" and not plan.unbroken
            sentence += f" {self._lower_rate(step, plan.onset, readings, blame_rate=blame_rate)}"
        self._rate.warm_up_again()
        self._episode.note_rollback(plan, step, restored, self._options.snapshot_every)
        self._due = max(self._due, step + self._options.rewarm_steps)
        return Outcome(plan.onset, restored, True, sentence)

    def _lower_rate(self, step: int, onset: int, readings: Sequence[Reading], *, blame_rate: bool) -> str:
        peak = max((reading.lr for reading in readings if reading.step >= onset and reading.lr), default=0.0)
        # A warm-up from the start of the run could have raised the rate this much since, and that is no jump.
        warm_up = (step + 1) / (self._episode.first_onset + 1)
        return self._rate.lower(self._episode.rates_before, peak / warm_up, blame_rate=blame_rate)

    def restore_latest(self) -> dict[str, Any] | None:
        """Restore the newest good snapshot on disk, and return the guard's state that went with it."""
        steps = self._common_steps()
        self._owns_shelf = self._owns_shelf or not steps
        state = self._restore_one_of(steps[::-1])
        if state is None and steps:
            raise ValueError(f"none of the snapshots in {self._options.snapshot_directory} can be restored")
        return state and state["guard"]

    def _restore_one_of(self, steps: list[int]) -> snapshot.State | None:
        run = self._run
        for step in steps:
            try:
                state = self._shelf.get(step)
            except ValueError as error:
                logger.warning("A snapshot is passed over: %s", error)
                continue
            if not self._owns_shelf and any(problems := run.ranks.gather(snapshot.mismatch(run, state)).values()):
                raise ValueError(f"the snapshot of step {step} is of another run: {next(filter(None, problems))}")
            snapshot.restore(run, self._detector, state)
            if self._is_sound():  # damage in memory can be older than the step that found it
                return state
        return None

    def _is_sound(self) -> bool:
        run = self._run
        tensors = [parameter for parameter in run.parameters() if parameter.requires_grad]
        tensors += [tensor for optimizer in run.optimizers for tensor in state_tensors(optimizer)]
        run.buffers.save()
        return all(run.ranks.gather(all_tensors_finite(tensors) and not run.buffers.damaged()).values())

    def _common_steps(self) -> list[int]:
        return sorted(set.intersection(*map(set, self._run.ranks.gather(self._shelf.steps()).values())))

    def _live_state(self) -> snapshot.State:
        return snapshot.live_state(self._run, self._detector)

    def _has_lazy_parameters(self) -> bool:
        return any(map(is_lazy, self._run.model.parameters()))

    def _over_budget(self, state: snapshot.State) -> str | None:
        size, budget = snapshot.bytes_per_rank(state), self._options.max_snapshot_bytes
        if size <= budget:
            return None
        return (
            f"one snapshot takes {size:,} bytes, and max_snapshot_bytes is {budget:,}. "
            "Raise it, and set snapshot_directory if memory is short."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"due": self._due, "reset_at": self.reset_at, "episode": asdict(self._episode)}

    def load_state_dict(self, state: dict[str, Any] | None, step: int) -> None:
        """Carry on at `step`. Snapshots on disk from before it are this run's; those in memory may not be."""
        if isinstance(self._shelf, MemoryShelf):
            self._shelf.drop(self._shelf.steps())
        self._owns_shelf = True
        self.reset_at = state["reset_at"] if state else -1
        self._episode = Episode(**state["episode"]) if state else Episode()
        self._due = state["due"] if state and any(held <= step for held in self._shelf.steps()) else step


def _by_preference(steps: list[int], latest: int, onset: int) -> list[int]:
    """Order the snapshots from before the onset: from `latest` backwards, and then those just after it."""
    return [step for step in reversed(steps) if step <= latest] + [step for step in steps if latest < step <= onset]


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
