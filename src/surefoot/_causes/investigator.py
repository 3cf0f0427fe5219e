"""Follows a run through the guard's events, and answers when something has gone wrong.

Each rank runs its experiments by itself. Only values that all ranks share decide when a collective is made, so an
error on one rank leaves no other waiting.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot._causes.conclusion import Conclusion, best_founded, cause_on_sight, conclude
from surefoot._causes.evidence import Evidence
from surefoot._causes.experiments import Batch, Experiments
from surefoot._causes.fp16 import DroppedUpdates
from surefoot._causes.history import History
from surefoot._causes.run_warnings import RunWarnings, SilentFailure, cleared
from surefoot._causes.silent import SilentFailures
from surefoot._compat.graph_dtypes import dtypes_behind
from surefoot._failures import failures
from surefoot._monitors.finite import Slots, StepStats
from surefoot._monitors.layers import layer_history
from surefoot._recording import Recording
from surefoot._records import Diagnosis, LayerHistory, RootCause, StepMetrics
from surefoot._state.components import TrainingComponents
from surefoot._state.rng import RNGState
from surefoot._step import Finding, StepState

logger = logging.getLogger("surefoot")

_DENSE_STEPS = 12
#: The backward passes whose graphs are searched for 16-bit values.
_PASSES_WITH_GRAPH_SEARCH = (1, 8)
# A jump that nobody has reported is examined after this many steps at the soonest, and twice as many the next time.
_FIRST_WAIT, _LONGEST_WAIT = 8, 1024
# For so long, a fault on weights that no longer work is put down to the trouble that harmed them.
_STEPS_OF_ONE_TROUBLE = 200
# Without an experiment, only a loss this many times the first shows that the start has failed.
_FAILED_START_FACTOR = 100
_MAX_CONCLUSIONS = 64
_DAMAGE = ("weights_changed", "optimizer_state")


class Replays(Protocol):
    def replay(self, rng_state: RNGState) -> AbstractContextManager[Any]: ...
    def obstacle_to(self, recording: Recording, *, update_lands: bool) -> str | None: ...


@dataclass
class _Watch:
    """All that belongs to one optimizer, which may have a loss of its own."""

    history: History
    silent: SilentFailures
    dropped: DroppedUpdates = field(default_factory=DroppedUpdates)
    metrics: StepMetrics = StepMetrics(0, None, None, None)  # noqa: RUF009
    #: The learning rates of the running update, as lowered after a rollback: their mean, and each group's.
    lr: float = 0.0
    lrs: list[Any] = field(default_factory=list)
    #: The step of the jump that began the present trouble, and its cause on this rank.
    trouble: tuple[int, RootCause | None] | None = None
    next_jump: int = 0
    wait: int = _FIRST_WAIT
    has_diverged: bool = False


class Investigator:
    """All ranks call each method together. It changes nothing in the run, and its own errors are only logged."""

    def __init__(self, components: TrainingComponents, replays: Replays) -> None:
        self._components, self._replays = components, replays
        self._watches: WeakKeyDictionary[Optimizer, _Watch] = WeakKeyDictionary()
        self._dtypes: set[torch.dtype] = set()
        self._backward_passes = 0
        self._warnings = RunWarnings(components.ranks)
        self._has_failed = False
        #: The step and the conclusion for each kind of finding, since the present trouble began.
        self._concluded: dict[tuple[Any, ...], tuple[int, Conclusion]] = {}

    # The events of a step.

    def backward_starting(self, loss: Tensor | None) -> None:
        self._backward_passes += 1
        if self._backward_passes in _PASSES_WITH_GRAPH_SEARCH and loss is not None:
            with self._contained():
                self._dtypes |= dtypes_behind(loss) | {parameter.dtype for parameter in self._components.parameters()}
        for watch in self._watches.values():
            if watch.history.layers.is_due:
                with self._contained():
                    watch.history.layers.backward_starting()

    def measure(self, optimizer: Optimizer) -> Slots:
        """Return the slots for the check before an update, without a sync."""
        watch = self._watch(optimizer)
        slots: Slots = {"warns": bool(self._warnings.pending)}
        if watch.history.layers.is_due:
            slots["layers"] = self._sample(watch)
        return slots

    def note_stats(self, optimizer: Optimizer, stats: StepStats, slots: Mapping[str, Any], *, is_fault: bool) -> None:
        """Take the slots back, before anything is done about the step."""
        watch = self._watches[optimizer]
        layers = watch.history.layers
        watch.metrics, watch.lr = stats.metrics, slots["all_lrs"] / len(optimizer.param_groups)
        watch.lrs = [group.get("lr") for group in optimizer.param_groups]
        self._warnings.any_rank_has_some = bool(slots["warns"])
        watch.history.note_state(stats.metrics.step)
        if "layers" in slots:
            layers.add(stats.metrics.step, slots["layers"], stats.metrics.grad_norm)
        layers.count_step()
        if is_fault:  # the gradients are about to be dropped
            self._sample_now(watch, stats.metrics)
        if self._components.scaler:
            self._warnings.add(watch.dropped.note(overflow=stats.overflow, scale=stats.scale))

    def review(self, step: StepState, optimizer: Optimizer) -> list[Finding]:
        """Look at a step that has passed its checks, just before its update. Return the warnings that are due."""
        watch = self._watches[optimizer]
        history, metrics = watch.history, watch.metrics
        if metrics.loss is not None and history.trend.steps:
            self._follow_trouble(watch, step, metrics.loss)
        if self._is_sampled(watch, step.number):
            with self._contained():
                experiments = self._experiments(update_lands=True)
                failures = watch.silent.find(Batch(step), experiments, uses_fp16=self._uses(torch.float16))
                if not sum(map(self._warnings.add, failures)) and experiments.count:
                    self._warnings.add_cleared("some parameters get no gradient", experiments.count)
                history.note_sample(metrics)
        return self._warnings.take()

    def note_update(self, step: StepState, optimizer: Optimizer) -> None:
        """Take in an update that has been applied."""
        if watch := self._watches.get(optimizer):
            watch.history.layers.count_update(watch.lr)
            with self._contained():
                watch.history.note_update(step, watch.metrics, watch.lrs)

    def forget_normal_levels(self) -> None:
        """Start to learn what is usual again, as after a rollback or a change of data."""
        self._concluded.clear()
        for watch in self._watches.values():
            watch.history.forget_normal_levels()
            watch.trouble, watch.has_diverged = None, False

    # Questions.

    def failed_start(self) -> Finding | None:
        """Return a divergence that began before the detector had a baseline, as at a bad start or a bad resume."""
        watch = self._watches.get(self._components.optimizers[0])
        if not watch or watch.has_diverged or not (factor := (trend := watch.history.trend).failed_start()):
            return None
        onset = trend.recent[0].step
        harm = f"the loss has diverged since step {onset}, from {trend.first:.4g} to {trend.recent[-1].loss:.4g}"
        finding = Finding(kind="divergence", harm=harm, onset=onset)
        # The first batch may just have been an easy one, in which case it still is.
        now, experiments = None, self._experiments(update_lands=True)
        with self._contained():
            if first := watch.history.first_batch:
                outcome = experiments.run(first)
                now = outcome.loss / first.loss if outcome else None
        verdict = factor > _FAILED_START_FACTOR if now is None else not now < math.sqrt(factor)
        verdicts, replays = zip(*self._components.ranks.gather((verdict, experiments.count)).values(), strict=True)
        if any(verdicts):
            return finding
        suspicion = f"the loss has stayed above its first value since step {onset}"
        return cleared(suspicion, max(replays), onset) if any(replays) else None

    def investigate(self, step: StepState, finding: Finding, *, update_lands: bool) -> Finding:
        """Return a fault, spike or divergence with its cause. A rise that turns out healthy is no longer `harmful`."""
        first = self._components.optimizers[0]
        optimizer = (finding.kind != "divergence" and step.optimizer) or first
        watch = self._watches.get(optimizer) or self._watch(first)
        metrics = watch.metrics if watch.metrics.step == step.number else StepMetrics(step.number, None, None, None)
        if finding.kind != "divergence":
            self._sample_now(watch, metrics)
        own = self._conclude(watch, step, finding, metrics, self._experiments(update_lands=update_lands))
        conclusion = best_founded(list(self._components.ranks.gather(own).values()))
        if conclusion.cleared:
            watch.history.accept_rise()
            watch.trouble = None
            return cleared(finding.harm.replace("diverged", "risen"), conclusion.replays, finding.onset)
        watch.has_diverged |= finding.kind == "divergence"
        if finding.kind == "spike" and not (watch.trouble and watch.trouble[1]):
            watch.trouble = step.number, conclusion.cause
            watch.history.layers.sample_densely(_DENSE_STEPS)
        return conclusion.added_to(finding)

    def investigate_error(self, step: StepState, finding: Finding, *, update_lands: bool) -> Finding:
        """Return the cause of an error that a bad value has raised. This one needs no other rank."""
        watch = self._watch(self._components.optimizers[0])
        metrics = StepMetrics(step.number, None, None, None)
        if self._components.ranks.size == 1:
            self._sample_now(watch, metrics)
        experiments = self._experiments(update_lands=update_lands)
        return self._conclude(watch, step, finding, metrics, experiments).added_to(finding)

    def layer_history(self) -> LayerHistory | None:
        with self._contained():
            return layer_history(watch.history.layers for watch in self._watches.values())
        return None

    def close(self) -> None:
        """Let go of the batches and the copies."""
        self._watches.clear()

    # The parts.

    def _uses(self, dtype: torch.dtype) -> bool:
        # A compiled model's graph does not show its dtypes.
        return dtype in self._dtypes or (dtype is torch.float16 and self._components.scaler is not None)

    def _experiments(self, *, update_lands: bool) -> Experiments:
        obstacle_to = partial(self._replays.obstacle_to, update_lands=update_lands)
        return Experiments(self._components, self._replays.replay, obstacle_to)

    def _watch(self, optimizer: Optimizer) -> _Watch:
        if optimizer in self._watches:
            return self._watches[optimizer]
        history = History(self._components, optimizer)
        self._watches[optimizer] = watch = _Watch(history, SilentFailures(history))
        return watch

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except failures():
            level = logging.DEBUG if self._has_failed else logging.WARNING
            logger.log(level, "The search for root causes failed. The run is not affected.", exc_info=True)
            self._has_failed = True

    def _sample(self, watch: _Watch) -> Tensor:
        with self._contained():
            # The first optimizer to step also looks after the parameters that no stepping optimizer holds.
            is_first = watch is next(iter(self._watches.values()))
            watch.history.follow_parameters(list(self._watches) if is_first else None)
            return watch.history.layers.measure()
        return watch.history.layers.blank()

    def _is_sampled(self, watch: _Watch, step: int) -> bool:
        samples = watch.history.layers.samples
        return bool(samples) and samples[-1].step == step

    def _sample_now(self, watch: _Watch, metrics: StepMetrics) -> None:
        """Sample a troubled step, with a sync and a collective of its own, unless the weights are the same."""
        layers = watch.history.layers
        if not self._is_sampled(watch, metrics.step) and not layers.is_sampled_twice_unchanged:
            slot = self._components.ranks.mean({"layers": self._sample(watch)})["layers"]
            layers.add(metrics.step, slot, metrics.grad_norm)

    def _follow_trouble(self, watch: _Watch, step: StepState, loss: float) -> None:
        """Note what a jump of the loss shows. By the time that it is a divergence, that evidence will be gone."""
        trend = watch.history.trend
        if trend.is_unusual(watch.metrics.grad_norm):
            watch.history.layers.sample_soon()
        if watch.trouble:
            if step.number > watch.trouble[0] and trend.is_calm(loss):
                watch.trouble = None
                self._concluded.clear()
        elif trend.is_jump(loss) and step.number >= watch.next_jump:
            is_soon = step.number < watch.next_jump + 4 * watch.wait
            watch.wait = min(2 * watch.wait, _LONGEST_WAIT) if is_soon and watch.next_jump else _FIRST_WAIT
            watch.next_jump = step.number + watch.wait
            self._sample_now(watch, watch.metrics)
            watch.history.layers.sample_densely(_DENSE_STEPS)
            cause = None
            with self._contained():
                cause = self._cause_of_jump(watch, step, loss)
            watch.trouble = step.number, cause

    def _cause_of_jump(self, watch: _Watch, step: StepState, loss: float) -> RootCause | None:
        jump = Finding(kind="spike", harm="the loss jumped", harmful=False, onset=step.number)
        trend = watch.history.trend
        batch = Batch(step, _worst_micro_batch(step))
        none = Experiments(self._components, self._replays.replay, lambda _: "there was nothing to report yet")
        cause = cause_on_sight(Evidence(watch.history, none, jump, watch.metrics, batch, None))
        # Such damage may heal before it is a divergence, but it has cost the run its progress all the same.
        if not (cause and cause.kind in _DAMAGE and loss - trend.best > 0.7 * (trend.first - trend.best)):
            return cause
        experiments = self._experiments(update_lands=True)
        tested = self._conclude(watch, step, jump, watch.metrics, experiments).cause
        harm = "the loss has jumped, and the run has lost its progress"
        failure = SilentFailure(harm, tested) if tested and tested.confirmed and tested.kind in _DAMAGE else None
        if not self._warnings.add(failure) and experiments.count:
            self._warnings.add_cleared(f"the loss jumped to {loss:.4g} as the weights changed", experiments.count)
        return tested if experiments.count else cause

    def _conclude(
        self, watch: _Watch, step: StepState, finding: Finding, metrics: StepMetrics, experiments: Experiments
    ) -> Conclusion:
        seen, last = finding.diagnosis or Diagnosis(), watch.history.last_batch
        began, earlier = watch.trouble or (None, None)
        if finding.kind == "fault" and began is not None and step.number - began > _STEPS_OF_ONE_TROUBLE:
            earlier = None
        # A fault that comes again on the same weights is looked at once more, since they may be what has broken.
        key: tuple[Any, ...] = finding.kind, seen.phase, seen.op, seen.lineno, seen.module, seen.cause
        key += (
            (began, bool(last and last.step < step.number - 1)) if finding.kind == "fault" else (began or step.number,)
        )
        if key in self._concluded and finding.kind != "divergence":
            first_step, known = self._concluded[key]
            return known.repeated_from(first_step)
        conclusion = Conclusion()
        with self._contained():
            index = _worst_micro_batch(step) if finding.micro_batch < 0 else finding.micro_batch
            batch = Batch(step, index, finding.value) if step.micro_batches else None
            evidence = Evidence(watch.history, experiments, finding, metrics, batch, began)
            low_precision = self._uses(torch.float16) or self._uses(torch.bfloat16)
            low_precision |= any("float16" in tensor.dtype for tensor in seen.tensors)
            conclusion = conclude(evidence, watch.silent.stale or earlier, low_precision=low_precision)
        if len(self._concluded) > _MAX_CONCLUSIONS:
            self._concluded.clear()
        self._concluded[key] = step.number, conclusion
        return conclusion._replace(replays=experiments.count)


def _worst_micro_batch(step: StepState) -> int:
    losses = [-math.inf if batch.loss is None else float(batch.loss) for batch in step.micro_batches]
    return max(range(len(losses)), key=losses.__getitem__, default=-1)
