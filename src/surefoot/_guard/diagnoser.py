"""Replays a step to learn where its trouble came from. Nothing that fails here reaches the run."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import OutOfMemoryError, Tensor
from torch.optim import Optimizer

from surefoot._compat.graph import TRACING
from surefoot._data import Fails, RowTracker, merge_rows
from surefoot._diagnosis import CORRECT_THE_DATA, StateReset, diagnose_step, find_samples, nan_in_inputs, not_repeatable
from surefoot._failures import failures, ignoring_failures
from surefoot._options import Options
from surefoot._records import Diagnosis, Hint
from surefoot._replay import OutOfStep, RecordedStep, Replayer, ReplayRefused, Replays
from surefoot._state.checksums import checksums
from surefoot._state.components import TrainingComponents
from surefoot._state.rng import RNGState
from surefoot._step import Finding, MicroBatch, StepState
from surefoot._tensors.scan import all_tensors_finite, read
from surefoot._tensors.summaries import summarize
from surefoot._tensors.trees import batch_tensors

_OUTLIERS = Hint(
    "A replay gave the same large gradient.", fix="look for an outlier or a placeholder in the inputs and labels."
)
_IN_THE_DATA = Hint("The loader handed out the NaN.", fix=CORRECT_THE_DATA)
_UNRECORDED = "the step may have run in a context that is not recorded, such as fp8 autocast"


def micro_batch_of(step: StepState, finding: Finding) -> MicroBatch:
    """Return the micro-batch where a finding began. Another rank may have had more of them."""
    return step.micro_batches[min(finding.micro_batch, len(step.micro_batches) - 1)]


class Diagnoser:
    """Traces every fault once, and confirms the first few of each kind. All ranks call each method together."""

    def __init__(self, components: TrainingComponents, options: Options, replayer: Replayer) -> None:
        self._components, self._options, self._replayer = components, options, replayer
        self.rows = RowTracker()
        #: How many faults there have been of each kind, and the kinds whose samples only a search can find.
        self._kinds: Counter[tuple[Any, ...]] = Counter()
        self._needs_search: set[tuple[Any, ...]] = set()

    def explain_fault(self, step: StepState, finding: Finding, *, in_a_row: int) -> Finding:
        """Return a fault, or a warning of a bad value, with the operation, line and samples that a replay shows."""
        sharding, seen, lands = self._components.parallel.sharding, finding.diagnosis, finding.kind != "fault"
        if seen is None or finding.damaged or not (self._options.replays and TRACING):
            return finding
        # Flat shards cannot be updated on copies, nor brought back from a pass that raises.
        if sharding.is_flat and (seen.phase == "optimizer" or (sharding.gathers and finding.value == "error")):
            return finding
        phase = seen.phase
        optimizers = [step.optimizer] if step.optimizer and phase == "optimizer" else []
        later = (
            [] if lands or (sharding.gathers and sharding.is_flat) else step.micro_batches[finding.micro_batch :][1:]
        )

        def steps() -> dict[tuple[str, int], RecordedStep]:
            ways = micro_batch_of(step, finding).replays(finding.value)
            others = {("later", index): way for index, each in enumerate(later) for way in each.replays()[:1]}
            return {**{("first", index): way for index, way in enumerate(ways)}, **others}

        def question(replays: Replays) -> tuple[Diagnosis | None, str | None]:
            """Return the diagnosis, or else why a healthy replay proves nothing. Neither if there was no replay."""
            gap = None
            for label in (key for key in replays.steps if key[0] == "first" and not replays.obstacle(key)):
                gap = _gap(step, phase, replays.steps[label])
                found = self._trace(replays, label, optimizers, gap is None, in_a_row, lands)
                if not found and not gap and self._components.ranks.rank in finding.ranks and replays.can_vary_inputs:
                    found = diagnose_step(replays, label, optimizers=optimizers, repeat=lambda _: False)
                    found = found and not_repeatable(found, same_inputs=True)
                if found:
                    bad = [("later", index) for index, each in enumerate(later) if _has_bad_loss(each)]
                    bad = [key for key in bad if found.rows and key in replays.steps]
                    others = [
                        self._replayer.contained(self._trace, replays, key, [], False, in_a_row, lands) for key in bad
                    ]
                    return merge_rows(found, filter(None, others)), None
                gap = gap or _UNRECORDED
            return None, gap

        answers = self._replayer.together(question, steps, update_lands=lands)
        reports = {rank: answer or (None, None) for rank, answer in answers.items()}
        origins = {rank: found for rank, (found, _) in reports.items() if found and (found.phase or found.hint)}
        ranks = finding.ranks
        if origins and all(map(any, reports.values())):
            ranks = tuple(rank for rank in ranks if rank in origins) or tuple(origins)
        if found := next((origins[rank] for rank in ranks if rank in origins), None):
            found = merge_rows(found, [other for other in origins.values() if other is not found])
            seen = replace(found, harm=seen.harm, tensors=found.tensors or seen.tensors)
        elif all(gaps := [reports[rank][1] for rank in ranks]) and (seen.phase or not seen.hint):
            seen = replace(seen, reproduced=False, hint=f"A replay was healthy, which proves nothing: {gaps[0]}.")
        return replace(finding, diagnosis=seen, ranks=ranks)

    def _trace(
        self, replays: Replays, label: Hashable, optimizers: list[Optimizer], is_exact: bool, in_a_row: int, lands: bool
    ) -> Diagnosis | None:
        first: list[Diagnosis] = []

        def repeat(found: Diagnosis) -> bool:
            if self._components.ranks.size > 1 and in_a_row > 1:  # the other ranks wait meanwhile
                return False
            first.append(found)
            self._kinds[_kind(found)] += 1
            is_new = self._kinds[_kind(found)] <= self._options.replays
            return is_new or (_kind(found) in self._needs_search and in_a_row <= self._options.replays)

        found = diagnose_step(replays, label, optimizers=optimizers, repeat=repeat, same_inputs=is_exact)
        if found and first and found.samples != first[0].samples:
            self._needs_search.add(_kind(found))

        def fails(change: Any) -> bool:
            return not replays.run(label, inputs=change, backward=True).is_finite

        may_vary = replays.can_vary_inputs and not lands
        return found and self._with_rows(found, replays.steps[label], lands=lands, fails=fails if may_vary else None)

    def _with_rows(self, found: Diagnosis, step: RecordedStep, *, lands: bool, fails: Fails | None = None) -> Diagnosis:
        return self.rows.add_rows(found, step.inputs, show=self._options.save_batch, may_reread=not lands, fails=fails)

    def explain_spike(self, step: StepState, finding: Finding, usual_norm: float, *, update_lands: bool) -> Finding:
        """Return a harmful spike with the rank, the micro-batch and the samples whose gradient is far out."""
        ranks, unknown = self._components.ranks, Diagnosis(harm=finding.harm)
        totals = read([0.0 if batch.gradients is None else batch.gradients for batch in step.micro_batches])
        growth = [later - earlier for earlier, later in zip([0.0, *totals], totals, strict=False)]
        peaks = ranks.gather((max(totals), growth.index(max(growth))))
        rank = max(peaks, key=peaks.__getitem__)
        finding = replace(finding, ranks=(rank,), micro_batch=peaks[rank][1])
        ways = micro_batch_of(step, finding).replays
        ask = partial(self._replayer.together, steps=lambda: dict(enumerate(ways())), update_lands=update_lands)
        if self._components.reads_shards and ranks.size > 1:
            if None in (norms := ask(_own_grad_norm)).values():
                return replace(finding, ranks=tuple(peaks), diagnosis=unknown)
            finding = replace(finding, ranks=(rank := max(norms, key=lambda rank: norms[rank] or 0.0),))

        def question(replays: Replays) -> Diagnosis | None:
            if rank != ranks.rank or (label := _first_allowed(replays)) is None or not replays.can_vary_inputs:
                return None
            threshold = math.sqrt(replays.run(label, backward=True).grad_norm * usual_norm)

            def is_far_out(selection: Any) -> bool:
                return not replays.run(label, inputs=selection, backward=True).grad_norm <= threshold

            recorded = replays.steps[label]
            if threshold > usual_norm and (samples := find_samples(replays.model, recorded.inputs, is_far_out)):
                found = replace(unknown, samples=samples, cause="batch", hint=_OUTLIERS)
                return self._with_rows(found, recorded, lands=update_lands, fails=is_far_out)
            return None

        return replace(finding, diagnosis=ask(question)[rank] or unknown)

    def explain_error(
        self, steps: Sequence[RecordedStep], *, update_lands: bool
    ) -> tuple[RecordedStep | None, Diagnosis | None]:
        """Return the first of the steps that shows a bad value on this rank, and where that came from."""
        replays = self._replayer.alone(dict(enumerate(steps)), update_lands=update_lands)
        for label, step in enumerate(steps):
            with ignoring_failures():  # the error has another cause, and has simply come again
                if found := self._trace(replays, label, [], step.gap is None, 1, update_lands):
                    return step, found
        return None, None

    def explain_input(self, name: str, tensor: Tensor) -> Diagnosis | None:
        """Return the dataset rows behind the NaN in a tensor, if a loader has handed it out. Nothing is replayed."""
        if not (tensor.dim() and tensor.numel()):
            return None
        samples = tensor.isnan().reshape(len(tensor), -1).any(1).nonzero().flatten().tolist()
        found = Diagnosis(
            phase="input",
            path=name,
            samples=samples,
            batch_size=len(tensor),
            cause="batch",
            hint=_IN_THE_DATA,
            tensors=(summarize(name, tensor),),
        )
        found = self.rows.add_rows(found, {name: tensor}, show=self._options.save_batch, may_reread=False)
        return found if found.rows else None

    def explain_evaluation(self, step: RecordedStep) -> Diagnosis | None:
        """Return where a NaN under evaluation came from, or without a replay what its inputs show."""
        if found := self.explain_error([step], update_lands=True)[1]:
            return found
        found = self._replayer.contained(nan_in_inputs, step.inputs)
        return found and self._with_rows(found, step, lands=True)

    def can_rewind_rng(self, step: StepState, finding: Finding, last_good: RecordedStep | None, in_a_row: int) -> bool:
        """Return whether the trouble lies in the batch. If it lies in a random draw, a rewind would draw it again."""
        micro_batch, sharding = micro_batch_of(step, finding), self._components.parallel.sharding

        def steps() -> dict[str, RecordedStep]:
            if not (ways := micro_batch.replays(finding.value)) or finding.damaged:
                return {}
            if last_good:  # would these draws spoil a good batch?
                return {"fails": last_good.redrawn(ways[0].rng_state), "passes": last_good}
            return {"fails": ways[0], "passes": ways[0].redrawn(RNGState.capture())}

        def question(replays: Replays) -> bool:
            if not ((batch := micro_batch.batch) and batch.holds_data):
                return False
            if self._components.ranks.rank not in finding.ranks or not all_tensors_finite(
                batch_tensors(batch.recover())
            ):
                return True
            # A draw that no replay can show, such as NumPy's, shows itself by failing again and again.
            if in_a_row > max(self._options.max_consecutive_skips // 2, 2):
                return False
            if finding.diagnosis is not None and finding.diagnosis.phase == "input":
                return False
            can_tell = replays.steps and not (sharding.gathers and sharding.is_flat)
            return not (can_tell and _passes(replays, "fails") is False and _passes(replays, "passes"))

        return False not in self._replayer.together(question, steps, update_lands=False).values()

    def passes(self, step: RecordedStep | None) -> bool:
        """Return whether, on every rank, a recorded step is finite on the weights as they are now."""
        steps = {0: step} if step else {}
        answers = self._replayer.together(lambda replays: steps and _passes(replays, 0), steps.copy, update_lands=False)
        return all(answers.values())

    def has_finite_gradients(self, step: StepState, finding: Finding) -> bool:
        """Return whether, on every rank, a pass whose loss is not finite has finite gradients without a loss scale."""

        def question(replays: Replays) -> bool:
            if self._components.ranks.rank not in finding.ranks:
                return True
            with ignoring_failures():  # a function has rejected a bad value
                return replays.can_vary_inputs and math.isfinite(replays.run(0, backward=True).grad_norm)
            return False

        ways = micro_batch_of(step, finding).replays
        return all(self._replayer.together(question, lambda: dict(enumerate(ways()[-1:])), update_lands=False).values())

    def rows_behind(self, step: StepState, finding: Finding) -> Hashable:
        """Return a value that is equal for findings that the same rows have caused, and the same on every rank."""
        diagnosis, rows = finding.diagnosis or Diagnosis(), step.number
        if diagnosis.dataset_indices:
            return tuple(diagnosis.dataset_indices)
        with ignoring_failures():
            for recording in micro_batch_of(step, finding).replays()[:1]:
                tensors, samples = batch_tensors(recording.inputs), diagnosis.samples
                if samples:
                    tensors = [tensor[samples] for tensor in tensors if tensor.dim() and len(tensor) > max(samples)]
                rows = hash(tuple(checksums(tensors))) if tensors else rows
        return self._components.ranks.gather(rows)[finding.ranks[0]]


def _first_allowed(replays: Replays) -> Hashable | None:
    return next((label for label in replays.steps if not replays.obstacle(label)), None)


def _own_grad_norm(replays: Replays) -> float | None:
    return None if (label := _first_allowed(replays)) is None else replays.run(label, backward=True).grad_norm


def _passes(replays: Replays, label: Hashable) -> bool | None:
    try:
        reset = StateReset([replays.model, *replays.steps[label].modules])
        return replays.run(label, backward=True, observer=reset).is_finite and not reset.hid_constants
    except (ReplayRefused, OutOfStep, OutOfMemoryError):
        return None
    except failures():  # a function has rejected a bad value
        return False


def _has_bad_loss(micro_batch: MicroBatch) -> bool:
    return micro_batch.loss is not None and not math.isfinite(micro_batch.loss)


def _gap(step: StepState, phase: str | None, recorded: RecordedStep) -> str | None:
    """Return a clause on how a replay may differ from the step, if anything is known to."""
    if recorded.gap or step.updated:  # an earlier update of this step has been undone
        return recorded.gap or "it ran on earlier weights"
    if phase is None and step.inherits_gradients:
        return "its gradients were added to some that had not been cleared"
    if phase == "forward" and not step.delimited:
        return "a forward pass that had no backward pass may have written the buffer"
    return None


def _kind(diagnosis: Diagnosis) -> tuple[Any, ...]:
    return diagnosis.phase, diagnosis.op, diagnosis.filename, diagnosis.lineno, diagnosis.module
