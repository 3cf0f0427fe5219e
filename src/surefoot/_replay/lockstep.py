"""Keeps all ranks in step while they replay a model that communicates.

The ranks agree on each trial before it begins, and on each collective before it is made. So a rank whose replay has
failed, as when memory runs out, tells the others at the very point where they would have waited for it.
"""

import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from surefoot._compat.dispatch import Call
from surefoot._distributed.ranks import Ranks
from surefoot._failures import failures
from surefoot._replay.recorded_step import RecordedStep
from surefoot._replay.trials import OutOfStep, Trial
from surefoot._state.checksums import checksums
from surefoot._tensors.trees import batch_tensors


class Lockstep:
    """All ranks build it together, and `obstacle(label)` is then the same on all."""

    def __init__(
        self, ranks: Ranks, steps: Mapping[Any, RecordedStep], obstacle: Callable[[RecordedStep], str | None]
    ) -> None:
        self._ranks = ranks
        self._reports = ranks.gather({label: _report(step, obstacle) for label, step in steps.items()})
        self._is_over = self._is_broken = False

    def obstacle(self, label: Hashable) -> str | None:
        reports = (own.get(label, "another rank has no recording of it") for own in self._reports.values())
        return next((report for report in reports if isinstance(report, str)), None)

    def choose(self, wanted: Trial | None, *, is_late: bool) -> Trial | None:
        """Return this rank's part in the next trial, or None once no rank wants another or one is out of time."""
        requests = {} if self._is_over else self._ranks.gather((wanted, is_late))
        asking = {rank: trial for rank, (trial, _) in requests.items() if trial}
        if not asking or any(is_late for _, is_late in requests.values()):
            self._is_over = True
            return None
        self._is_broken, trial = False, next(iter(asking.values()))._replace(inputs=None)
        # Each rank varies its own inputs, but those that have equal ones, as in tensor parallelism, keep them equal.
        inputs = self._reports[self._ranks.rank][trial.label]
        alike = (other for rank, other in asking.items() if self._reports[rank][trial.label] == inputs)
        return next((other for other in alike if other._replace(inputs=None) == trial), trial)

    def before_collective(self, call: Call, members: tuple[int, ...]) -> None:
        """Raise on every rank, unless all are at a collective, and each group's members at the same one."""
        # The sizes of an all-to-all differ by design, and the root of a scatter has more tensors than the others.
        shapes = None if re.search("to_?all", call.op.name) else {tensor.shape for tensor in call.inputs()}
        plans = self._ranks.gather((members, call.op.name, shapes))
        if not all(plan and all(plans[member] == plan for member in plan[0]) for plan in plans.values()):
            self._is_broken = True
            raise OutOfStep

    def end_trial(self) -> None:
        """Answer the others' `before_collective` or `end_trial`, unless an earlier answer has ended the trial."""
        if not self._is_broken:
            self._ranks.gather(None)


def _report(step: RecordedStep, obstacle: Callable[[RecordedStep], str | None]) -> str | list[int]:
    """Return why a step cannot be replayed on this rank, or else a checksum of its inputs."""
    try:
        return obstacle(step) or checksums(batch_tensors(step.inputs))
    except failures():
        return "its inputs cannot be read"
