"""Replays a step to learn where its trouble came from. Nothing that fails here reaches the run."""

import logging
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surefoot._compat.graph import TRACING
from surefoot._data import RowTracker, merge_rows
from surefoot._diagnosis import NOT_REPRODUCED, diagnose_step, find_samples, nan_in_inputs
from surefoot._failures import failures, ignoring_failures
from surefoot._options import Options
from surefoot._recording import Recording, possible_side_effect, recorder
from surefoot._records import Diagnosis
from surefoot._state.checksums import checksums
from surefoot._state.components import TrainingComponents
from surefoot._state.rng import RNGState
from surefoot._state.sandbox import sandboxed
from surefoot._step import Finding, MicroBatch, StepState
from surefoot._tensors.scan import all_tensors_finite, read, square_sum
from surefoot._tensors.trees import batch_tensors, copy_batch

logger = logging.getLogger("surefoot")

_OUTLIERS = (
    "A replay gave the same large gradient.\nFix: look for an outlier or a placeholder in the inputs and labels."
)


@contextmanager
def logged_failure() -> Iterator[None]:
    try:
        yield
    except failures():
        logger.warning("The step could not be diagnosed. It is still handled as the options say.", exc_info=True)


def micro_batch_of(step: StepState, finding: Finding) -> MicroBatch:
    """Return the micro-batch where a finding began. Another rank may have had more of them."""
    return step.micro_batches[min(finding.micro_batch, len(step.micro_batches) - 1)]


class Diagnoser:
    """Traces every fault once, and confirms the first few of each kind. All ranks call each method together."""

    def __init__(self, components: TrainingComponents, options: Options) -> None:
        self._components, self._options = components, options
        self.replaying = False
        self.rows = RowTracker()
        #: How many faults there have been of each kind, and the kinds whose samples only a search can find.
        self._kinds: Counter[tuple[Any, ...]] = Counter()
        self._needs_search: set[tuple[Any, ...]] = set()

    def obstacle_to(self, recording: Recording, *, update_lands: bool) -> str | None:
        """Say why a recording must not be replayed. Where the update lands, a replay must be sure to leave no trace."""
        if not self._options.replays:
            return "replays are turned off"
        if not update_lands:
            return None
        if self._components.parallel.sharded:
            return "the model is sharded"
        return possible_side_effect(recording, self._components.model)

    def _allowed(self, replays: list[Recording], *, update_lands: bool) -> list[Recording]:
        with logged_failure():
            return [each for each in replays if not self.obstacle_to(each, update_lands=update_lands)]
        return []

    def explain_fault(self, step: StepState, finding: Finding, *, in_a_row: int) -> Finding:
        """Return a fault, or a warning of a bad value, with the operation, line and samples that a replay shows."""
        components, seen = self._components, finding.diagnosis
        if seen is None or finding.damaged or not (self._options.replays and TRACING):
            return finding
        if seen.phase == "optimizer" and components.parallel.sharding.is_flat:  # its update cannot be tried on copies
            return finding
        update_lands = finding.kind != "fault"
        replays = self._allowed(micro_batch_of(step, finding).replays(finding.value), update_lands=update_lands)
        if components.parallel.sharded:
            # Its replay has collectives, so every rank must run one, and none may leave it with an error.
            can_replay = finding.value != "error" and bool(replays) and _is_readable(replays[0])
            replays = replays[: all(components.ranks.gather(can_replay).values())]
        optimizers = [step.optimizer] if step.optimizer and seen.phase == "optimizer" else []
        found, is_healthy, gap = None, False, None
        with logged_failure():
            for recording in replays:
                # An earlier update of this step has been undone, so the replay runs on other weights.
                gap = recording.gap or ("it ran on earlier weights" if step.updated else None)
                if seen.phase is None and step.inherits_gradients:
                    gap = gap or "its gradients were added to some that had not been cleared"
                if seen.phase == "forward" and not step.delimited:
                    gap = gap or "a forward pass that had no backward pass may have written the buffer"
                if found := self._trace(recording, optimizers, same_inputs=gap is None, in_a_row=in_a_row):
                    found = self._with_rows(found, recording, update_lands=update_lands)
                    break
            is_healthy = bool(replays) and found is None
            if found and found.dataset_indices and not (components.parallel.sharded or update_lands):
                found = merge_rows(found, self._later_faults(step, finding, in_a_row))

        reports = components.ranks.gather((found, is_healthy, gap))
        origins = {rank: found for rank, (found, _, _) in reports.items() if found and (found.phase or found.hint)}
        ranks = finding.ranks
        if origins and all(found or is_healthy for found, is_healthy, _ in reports.values()):
            ranks = tuple(rank for rank in ranks if rank in origins) or tuple(origins)
        if found := next((origins[rank] for rank in ranks if rank in origins), None):
            found = merge_rows(found, [other for other in origins.values() if other is not found])
            seen = replace(found, harm=seen.harm, tensors=found.tensors or seen.tensors)
        elif all(reports[rank][1] for rank in ranks) and (seen.phase or not seen.hint):
            if gap := next(filter(None, (reports[rank][2] for rank in ranks)), None):
                seen = replace(seen, reproduced=False, hint=f"A replay was healthy, which proves nothing: {gap}.")
            else:
                seen = replace(seen, reproduced=False, cause="transient", hint=NOT_REPRODUCED)
        return replace(finding, diagnosis=seen, ranks=ranks)

    def _later_faults(self, step: StepState, finding: Finding, in_a_row: int) -> Iterator[Diagnosis]:
        """Trace the step's later micro-batches whose loss is not finite, for their rows."""
        for micro_batch in step.micro_batches[finding.micro_batch :][1:]:
            if micro_batch.loss is not None and not math.isfinite(micro_batch.loss):
                for recording in micro_batch.replays()[:1]:
                    if found := self._trace(recording, [], same_inputs=recording.gap is None, in_a_row=in_a_row):
                        yield self._with_rows(found, recording, update_lands=False)

    def _trace(
        self, recording: Recording, optimizers: list[Optimizer], *, same_inputs: bool, in_a_row: int
    ) -> Diagnosis | None:
        first: list[Diagnosis] = []

        def repeat(found: Diagnosis) -> bool:
            if self._components.ranks.size > 1 and in_a_row > 1:  # the other ranks wait meanwhile
                return False
            first.append(found)
            self._kinds[_kind(found)] += 1
            is_new = self._kinds[_kind(found)] <= self._options.replays
            return is_new or (_kind(found) in self._needs_search and in_a_row <= self._options.replays)

        with self.replay(recording.rng_state):
            found = diagnose_step(
                self._components.model,
                recording.inputs,
                lambda _, inputs: self._loss(recording, inputs),
                optimizers=optimizers,
                other_modules=recording.modules,
                repeat=repeat,
                same_inputs=same_inputs,
            )
        if found and first and found.samples != first[0].samples:
            self._needs_search.add(_kind(found))
        return found

    def _with_rows(self, diagnosis: Diagnosis, recording: Recording, *, update_lands: bool) -> Diagnosis:
        show = self._options.save_batch
        return self.rows.add_rows(diagnosis, recording.inputs, show=show, may_reread=not update_lands)

    def explain_spike(self, step: StepState, finding: Finding, usual_norm: float, *, update_lands: bool) -> Finding:
        """Return a harmful spike with the rank, the micro-batch and the samples whose gradient is far out."""
        components = self._components
        totals = read([0.0 if batch.gradients is None else batch.gradients for batch in step.micro_batches])
        growth = [later - earlier for earlier, later in zip([0.0, *totals], totals, strict=False)]
        peaks = components.ranks.gather((max(totals), growth.index(max(growth))))
        rank = max(peaks, key=peaks.__getitem__)
        finding = replace(finding, ranks=(rank,), micro_batch=peaks[rank][1])
        diagnosis = Diagnosis(harm=finding.harm)
        if rank == components.ranks.rank and not components.parallel.sharded:
            with logged_failure():
                for recording in self._allowed(micro_batch_of(step, finding).replays(), update_lands=update_lands)[:1]:
                    if samples := self._samples_behind_spike(recording, usual_norm):
                        diagnosis = replace(diagnosis, samples=samples, cause="batch", hint=_OUTLIERS)
                        diagnosis = self._with_rows(diagnosis, recording, update_lands=update_lands)
        return replace(finding, diagnosis=components.ranks.gather(diagnosis)[rank])

    def _samples_behind_spike(self, recording: Recording, usual_norm: float) -> list[int] | None:
        threshold = math.sqrt(self._run(recording, recording.inputs)[1] * usual_norm)
        if not threshold > usual_norm:
            return None
        model = self._components.model
        return find_samples(model, recording.inputs, lambda part: not self._run(recording, part)[1] <= threshold)

    def explain_error(
        self, recordings: list[Recording], *, update_lands: bool
    ) -> tuple[Recording | None, Diagnosis | None]:
        """Return the first of the recordings that shows a bad value on this rank, and where that came from."""
        if not self._components.parallel.sharded:
            for recording in self._allowed(recordings, update_lands=update_lands):
                with ignoring_failures():  # the error has another cause, and has simply come again
                    if found := self._trace(recording, [], same_inputs=recording.gap is None, in_a_row=1):
                        return recording, self._with_rows(found, recording, update_lands=update_lands)
        return None, None

    def explain_evaluation(self, recording: Recording) -> Diagnosis | None:
        """Return where a NaN under evaluation came from, or without a replay what its inputs show."""
        if self._allowed([recording], update_lands=True):
            return self.explain_error([recording], update_lands=True)[1]
        with logged_failure():
            if found := nan_in_inputs(recording.inputs):
                return self._with_rows(found, recording, update_lands=True)
        return None

    def can_rewind_rng(self, step: StepState, finding: Finding, last_good: Recording | None, in_a_row: int) -> bool:
        """Return whether the trouble lies in the batch. If it lies in a random draw, a rewind would draw it again."""
        micro_batch, answer = micro_batch_of(step, finding), False
        if (batch := micro_batch.batch) and batch.holds_data:
            answer = True
            with logged_failure():
                if self._components.ranks.rank in finding.ranks and all_tensors_finite(batch_tensors(batch.recover())):
                    # A draw that no replay can show, such as NumPy's, shows itself by failing again and again.
                    is_stuck = in_a_row > max(self._options.max_consecutive_skips // 2, 2)
                    is_elsewhere = finding.diagnosis is not None and finding.diagnosis.phase == "input"
                    answer = not (is_stuck or is_elsewhere or self._lies_in_draws(micro_batch, finding, last_good))
        return all(self._components.ranks.gather(answer).values())

    def _lies_in_draws(self, micro_batch: MicroBatch, finding: Finding, last_good: Recording | None) -> bool:
        replays = micro_batch.replays(finding.value)
        if not replays or finding.damaged or not self._options.replays or self._components.parallel.sharded:
            return False
        if last_good:  # would these draws spoil a good batch?
            return not self._passes(last_good.redrawn(replays[0].rng_state)) and self._passes(last_good)
        return self._passes(replays[0].redrawn(RNGState.capture())) and not self._passes(replays[0])

    def passes(self, recording: Recording | None) -> bool:
        """Return whether, on every rank, a recorded step is finite on the weights as they are now."""
        ranks, answer = self._components.ranks, False
        if all(ranks.gather(recording is not None).values()) and recording and self._options.replays:
            answer = self._passes(recording)
        return all(ranks.gather(answer).values())

    def has_finite_gradients(self, step: StepState, finding: Finding) -> bool:
        """Return whether, on every rank, a pass whose loss is not finite has finite gradients without a loss scale."""
        answer = self._components.ranks.rank not in finding.ranks
        if not (answer or self._components.parallel.sharded):
            with ignoring_failures():  # a function has rejected a bad value
                for recording in self._allowed(micro_batch_of(step, finding).replays(), update_lands=False)[-1:]:
                    answer = math.isfinite(self._run(recording, recording.inputs)[1])
        return all(self._components.ranks.gather(answer).values())

    def rows_behind(self, step: StepState, finding: Finding) -> Hashable:
        """Return a value that is equal for findings that the same rows have caused, and the same on every rank."""
        diagnosis, rows = finding.diagnosis or Diagnosis(), step.number
        if diagnosis.dataset_indices:
            return tuple(diagnosis.dataset_indices)
        with logged_failure():
            for recording in micro_batch_of(step, finding).replays()[:1]:
                tensors, samples = batch_tensors(recording.inputs), diagnosis.samples
                if samples:
                    tensors = [tensor[samples] for tensor in tensors if tensor.dim() and len(tensor) > max(samples)]
                rows = hash(tuple(checksums(tensors))) if tensors else rows
        return self._components.ranks.gather(rows)[finding.ranks[0]]

    def _passes(self, recording: Recording) -> bool:
        try:
            return math.isfinite(sum(self._run(recording, recording.inputs)))
        except failures():  # a function has rejected a bad value
            return False

    def _run(self, recording: Recording, inputs: Any) -> tuple[float, float]:
        """Return the loss and the gradient norm of a replay that leaves the run unchanged."""
        components = self._components
        with self.replay(recording.rng_state), sandboxed(components.model, *recording.modules) as sandbox:
            sandbox.set_gradients_aside(components.leaves())
            loss = self._loss(recording, copy_batch(inputs))
            if loss.requires_grad:
                sandbox.backward(loss)
            return loss.item(), math.sqrt(square_sum(components.gradients()))

    def _loss(self, recording: Recording, inputs: Any) -> Tensor:
        model: Any = self._components.given_model  # a list or dict of modules, if that is what was given
        return recording.loss_fn(model, inputs)

    @contextmanager
    def replay(self, rng_state: RNGState) -> Iterator[None]:
        """Keep the guard and the other ranks out of a replay that starts from this RNG state."""
        now, self.replaying = RNGState.capture(), True
        try:
            with recorder.paused(), self._components.parallel.isolated():
                rng_state.restore()
                yield
        finally:
            self.replaying = False
            now.restore()


def _kind(diagnosis: Diagnosis) -> tuple[Any, ...]:
    return diagnosis.phase, diagnosis.op, diagnosis.filename, diagnosis.lineno, diagnosis.module


def _is_readable(recording: Recording) -> bool:
    with logged_failure():
        copy_batch(recording.inputs)
        return True
    return False
