"""Explains what a step has done without, and judges whether it should still be applied."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from surefoot._compat.graph import TRACING
from surefoot._data import merge_rows
from surefoot._diagnosis import diagnose_step, nan_in_inputs
from surefoot._diagnosis.sample_search import Selection
from surefoot._dropping import CommonValues, DroppedShare, Memory, RowCount, Samples
from surefoot._guard.actions import ActionRunner
from surefoot._guard.state import GuardState
from surefoot._options import Options
from surefoot._records import Diagnosis, Hint
from surefoot._records.input_names import input_name
from surefoot._records.root_cause import OF_THE_WHOLE_RUN
from surefoot._replay import RecordedStep, Replays
from surefoot._state.components import TrainingComponents
from surefoot._step import Drop, Finding, LeftOut, StepState

#: A larger batch is traced on a few of its samples, unless its fault is of a new kind.
_LARGEST_TRACED, _BAD_SAMPLES_TRACED = 4, 3
_ELSEWHERE_TOO = "Some of these samples fail in another place."


@dataclass
class _Report:
    """One rank's part in a step."""

    passes: int
    #: The samples that it has dropped one by one, the passes that it has left out, and the samples in those.
    samples: int = 0
    left_out: int = 0
    samples_left_out: int = 0
    #: The sum over its passes of the share that each has done without.
    shares: float = 0.0
    #: The axes of the model's input that may have the samples.
    axes: set[int] = field(default_factory=lambda: {0, 1})
    #: By entry, the value of each dropped row, and those of the kept rows.
    labels: list[tuple[str, dict[Hashable, int], Counter[int]]] = field(default_factory=list)
    #: For the first pass with a drop.
    finding: Finding | None = None


class DropReports:
    """All ranks call each method together."""

    def __init__(
        self, components: TrainingComponents, options: Options, state: GuardState, actions: ActionRunner, memory: Memory
    ) -> None:
        self._components, self._options, self._state, self._memory = components, options, state, memory
        self._rows, self._replayer = actions.diagnoser.rows, state.replayer
        self._share, self._count, self._common = DroppedShare(), RowCount(), CommonValues()
        #: The spike for which the current step has been run again.
        self.spike: Finding | None = None
        self._by_input: dict[Hashable, Diagnosis] = {}
        #: The kinds of fault whose cause has been looked for.
        self._investigated: set[Hashable] = set()

    def count_rows(self, *along_axes: float) -> None:
        count, before = self._count, self._count.total
        for axis, mean in enumerate(along_axes):
            count.along_axes[axis] += round(mean * self._components.ranks.size)
        self._state.log.rows_seen += count.total - before

    def finding_for(self, step: StepState) -> Finding:
        """Return a finding with what is `dropped`, or without that one for which the step is rejected."""
        spike, self.spike = self.spike, None
        drops = {i: m.drop for i, m in enumerate(step.micro_batches) if m.drop and m.gradients is not None}
        reports = self._components.ranks.gather(self._report(step, drops, self._trace(step, drops, spike)))
        findings = {rank: report.finding for rank, report in reports.items() if report.finding}
        finding = replace(next(iter(findings.values())), ranks=tuple(findings))
        found = [each.diagnosis for each in findings.values() if each.diagnosis]
        finding = replace(finding, diagnosis=merge_rows(found[0], found[1:]))

        def total(name: str) -> float:
            return sum(getattr(report, name) for report in reports.values())

        if total("left_out") == total("passes"):
            return finding if spike is None else spike
        if spike:
            finding = replace(spike, diagnosis=finding.diagnosis)
        else:
            finding = self._with_cause(step, finding)
            if finding.root_cause and finding.root_cause.kind in OF_THE_WHOLE_RUN:
                return finding
            share = total("shares") / total("passes")
            if excess := self._share.excess(step.number, share, self._options.max_skip_share):
                return replace(finding, past_limit=excess)
        before = self._count.total
        for report in reports.values():
            self._count.note_axes(report.axes)
            for labels in report.labels:
                self._common.add(*labels)
        log = self._state.log
        log.rows_seen = log.rows_seen + self._count.total - before if self._count.total else 0
        left_out = LeftOut(*(int(total(name)) for name in ("samples", "left_out", "passes")))
        return replace(finding, dropped=left_out.samples + int(total("samples_left_out")), left_out=left_out)

    def take_warning(self) -> Finding | None:
        if (news := self._common.take_news()) is None:
            return None
        harm, value = news  # a message reaches alerts and checkpoints, so it holds nothing from the data
        return Finding(kind="warning", harm=harm, diagnosis=Diagnosis(hint=f"That value is {value}."))

    def _with_cause(self, step: StepState, finding: Finding) -> Finding:
        seen, checks = finding.diagnosis or Diagnosis(), self._state.checks
        history = checks.history_of(step.optimizer)
        if (kind := _kind(seen)) in self._investigated and (seen.phase == "input" or history.trouble is None):
            return finding
        finding = checks.investigate(step.before_drops(), finding, history, update_lands=self._cannot_replay)
        if not (finding.root_cause and finding.root_cause.kind in OF_THE_WHOLE_RUN):
            self._investigated.add(kind)
        return finding

    @property
    def _cannot_replay(self) -> bool:
        sharding = self._components.parallel.sharding
        return sharding.gathers and sharding.is_flat

    def _trace(self, step: StepState, drops: dict[int, Drop], spike: Finding | None) -> Diagnosis | None:
        """Return where this rank's first drop came from. A row or an input that has been traced is not again."""
        if spike:
            return spike.diagnosis
        drop, traced, own = next(iter(drops.values()), None), list[int](), list[Diagnosis | None]()
        known = drop and self._replayer.contained(self._known_diagnosis, drop)

        def steps() -> dict[str, RecordedStep]:
            if drop is None or drop.whole is None:  # a sharded model needs this rank's pass too
                return {label: way for way in step.micro_batches[-1].replays()[:1] for label in ("whole", "part")}
            is_divided = drop.rest and drop.layout.size > _LARGEST_TRACED
            traced[:] = sorted(drop.samples[:_BAD_SAMPLES_TRACED] + drop.kept[:1]) if is_divided else []
            part = drop.whole.part(Selection(drop.layout, traced[:])) if traced else drop.whole
            return {"whole": drop.whole, "part": part}

        def question(replays: Replays) -> None:
            if drop is None or known or not (TRACING and replays.steps) or replays.obstacle("whole"):
                return
            own[:] = [diagnose_step(replays, "part", repeat=lambda _: False) if traced else None]
            if own[0] is None or _kind(own[0]) not in self._investigated:  # its message will count the bad values
                own[:], traced[:] = [diagnose_step(replays, "whole", repeat=lambda _: False)], range(drop.layout.size)

        if self._components.parallel.sharded or self._replayer.step_communicates:
            self._replayer.together(question, steps, update_lands=self._cannot_replay)
        elif drop and not known:
            self._replayer.ask(
                question, self._replayer.alone(self._replayer.contained(steps) or {}, update_lands=False)
            )
        found = known or next(iter(own), None)
        if drop is None or drop.whole is None:
            return None
        if found is None:
            return self._replayer.contained(nan_in_inputs, drop.whole.inputs)
        if not known and drop.rest:
            shown = {traced[sample] for sample in found.samples or ()}
            if shown and shown < set(drop.samples).intersection(traced):
                hint = Hint.of(found.hint)
                explanation = f"{hint.explanation} {_ELSEWHERE_TOO}".lstrip()
                return replace(found, hint=Hint(hint.seen, explanation, hint.fix, hint.mechanism))
            self._replayer.contained(self._remember, drop, found, traced)
        return found

    def _known_diagnosis(self, drop: Drop) -> Diagnosis | None:
        if drop.whole is None or not drop.samples:
            return None
        samples = Samples(drop.whole.inputs, drop.layout)
        for key, rows in samples.nonfinite.items():
            if rows.issuperset(drop.samples) and key in self._by_input:
                return self._by_input[key]
        known = [self._memory.rows.get(samples.signatures[sample]) for sample in drop.samples]
        return known[0] if all(known) and len({(each.op, each.lineno) for each in known if each}) == 1 else None

    def _remember(self, drop: Drop, found: Diagnosis, traced: list[int]) -> None:
        assert drop.whole
        samples, found = Samples(drop.whole.inputs, drop.layout), replace(found, tensors=(), spread=())
        self._memory.note_rows([samples.signatures[each] for each in drop.samples if each in traced], found)
        keys = [key for key, rows in samples.nonfinite.items() if rows == set(drop.samples)]
        if found.phase == "input" and len(keys) == 1:
            self._by_input[keys[0]] = found
            self._memory.inputs.setdefault(keys[0], True)

    def _report(self, step: StepState, drops: dict[int, Drop], traced: Diagnosis | None) -> _Report:
        report = _Report(passes=len(step.passes))
        found: list[Diagnosis] = []
        for index, drop in drops.items():
            shape, size, drop.is_counted = step.micro_batches[index].input_shape, drop.layout.size, True
            if drop.rest:
                report.samples += len(drop.samples) * (not self._repeats_last(step, index, drop))
                report.shares += len(drop.samples) / size
            else:
                report.left_out += 1
                report.samples_left_out += size or (shape[0] if shape else 1)
                report.shares += 1
            if shape or not index:  # a second backward pass has no forward pass of its own
                report.axes &= {axis for axis, length in enumerate(shape) if length == size or not size}
            value, harm = (drop.original and drop.original.bad_value()) or (None, drop.harm)
            diagnosis = replace(traced if traced and not found else Diagnosis(), harm=harm)
            if drop.samples:
                diagnosis = replace(diagnosis, samples=drop.samples, batch_size=size, cause="batch", reproduced=True)
            found.append(self._replayer.contained(self._with_rows, drop, diagnosis, report) or diagnosis)
            report.finding = report.finding or Finding(kind="fault", harm=harm, micro_batch=index, value=value)
        if report.finding:
            report.finding = replace(report.finding, diagnosis=merge_rows(found[0], found[1:]))
        return report

    def _repeats_last(self, step: StepState, index: int, drop: Drop) -> bool:
        """Return whether the pass before had the same batch, for another loss, and has dropped the same samples."""
        last = step.micro_batches[index - 1].drop if index else None
        if not (last and last.whole and drop.whole and last.samples == drop.samples):
            return False
        return Samples(last.whole.inputs, last.layout).signatures == Samples(drop.whole.inputs, drop.layout).signatures

    def _with_rows(self, drop: Drop, diagnosis: Diagnosis, report: _Report) -> Diagnosis:
        if drop.whole is None:
            return diagnosis
        diagnosis = replace(diagnosis, rows=(), dataset_indices=None, batch_number=None, batch_indices=None)
        replays = self._replayer.alone({0: drop.whole}, update_lands=False)

        def fails(change: Any) -> bool:
            return not replays.run(0, inputs=change, backward=True).is_finite

        diagnosis = self._rows.add_rows(diagnosis, drop.whole.inputs, show=self._options.save_batch, fails=fails)
        if drop.rest:
            samples = Samples(drop.whole.inputs, drop.layout)
            self._memory.note_rows([samples.signatures[sample] for sample in drop.samples], None)
            indices = {row.sample: row.key for row in diagnosis.rows}
            for path, tensor in samples.stacked.items():
                if tensor.numel() == samples.size and not (tensor.is_floating_point() or tensor.is_complex()):
                    values = tensor.flatten().tolist()
                    dropped = {indices.get(each, samples.signatures[each]): values[each] for each in drop.samples}
                    report.labels.append(
                        (input_name(drop.whole.inputs, path), dropped, Counter(values[each] for each in drop.kept))
                    )
        return diagnosis


def _kind(diagnosis: Diagnosis) -> Hashable:
    return diagnosis.phase, diagnosis.op, diagnosis.filename, diagnosis.lineno, diagnosis.path
