"""Keeps a buffer that is not finite, such as a statistic that is only logged, from costing a finite update."""

import math

from surefoot._guard.actions import ActionRunner
from surefoot._options import Options
from surefoot._records import Diagnosis, Hint
from surefoot._state.buffers import SavedBuffers
from surefoot._step import Finding, MicroBatch, StepState, StepStats

_PUT_BACK = "was given a value that is not finite, and has its earlier value back"
_LEFT = "holds a value that is not finite"
_HOW_TO_FIND = Hint(
    "The line that wrote it is not known.", fix='run once with on_fault="stop", which traces it, and correct that line.'
)


class BufferRepairs:
    """No other rank is needed."""

    def __init__(self, buffers: SavedBuffers, options: Options, actions: ActionRunner) -> None:
        self._buffers, self._actions, self._is_strict = buffers, actions, options.on_fault == "stop"
        #: Each layer may have such a buffer, so they are known by the last part of their names.
        self._told: set[str] = set()

    def repair(self, step: StepState, stats: StepStats) -> dict[str, str]:
        """Call it before a suspicious step is judged. Return what has become of each buffer."""
        spoils_update = stats.gradients_matter and not math.isfinite(stats.applied_norm or 0)
        if (
            self._is_strict
            or spoils_update
            or not stats.suspicious
            or any(map(MicroBatch.was_rejected, step.micro_batches))
        ):
            return {}
        put_back = self._buffers.repair()
        # Without the gradients, a bad loss may yet turn out a fault, and an older NaN may be its cause.
        if stats.has_bad_value and not (stats.optimizer and stats.gradients_matter):
            return {}
        return dict.fromkeys(put_back, _PUT_BACK) | dict.fromkeys(self._buffers.accept_the_rest(), _LEFT)

    def warn(self, step: StepState, outcomes: dict[str, str]) -> None:
        """Call it if the step is no fault."""
        for name, outcome in outcomes.items():
            if (key := name.rpartition(".")[2]) not in self._told:
                self._told.add(key)
                harm = f"the buffer {name} {outcome}. That alone does not skip a step. This is said only once"
                diagnosis = self._trace(step, name) if outcome == _PUT_BACK else None
                diagnosis = diagnosis or Diagnosis(tensor=name, hint=_HOW_TO_FIND)
                self._actions.warn_alone([Finding(kind="warning", harm=harm, diagnosis=diagnosis)])

    def _trace(self, step: StepState, name: str) -> Diagnosis | None:
        """The update lands, so this replays only what can leave no trace."""
        replays = step.micro_batches[-1].replays()[:1] if step.micro_batches else []
        found = self._actions.diagnoser.explain_error(replays, update_lands=True)[1]
        return found if found and found.tensor == name else None
