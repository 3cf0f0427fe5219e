"""Steps that a rank takes by itself: outside its DDP wrapper, or after the process group has been destroyed.

The other ranks may be anywhere, so the guard must not communicate. Nor may such a step change what the ranks have in
common, such as the step number and the history, since they may train together again.
"""

from surefoot._errors import TrainingDiverged
from surefoot._guard.state import GuardState
from surefoot._incidents import Incident
from surefoot._options import Options
from surefoot._records import RootCause
from surefoot._state.components import TrainingComponents
from surefoot._step import Finding, StepState

_UPDATES_BEFORE_WARNING = 100


class LoneSteps:
    """Tells those steps from the others, and checks them on this rank."""

    def __init__(self, components: TrainingComponents, options: Options, state: GuardState) -> None:
        self._components, self._options, self._state = components, options, state
        #: The number of DDP's collectives before the step's first backward pass.
        self._collectives: int | None = None
        #: Whether the latest update was a lone one. None before the first.
        self._was_alone: bool | None = None
        self._has_averaged, self._updates = False, 0

    def first_backward_starting(self) -> None:
        self._collectives = self._count()

    def _count(self) -> int | None:
        ranks, group = self._components.ranks, self._components.parallel.process_group
        return ranks.collectives_on(group) if group is not None and ranks.size > 1 and ranks.are_connected else None

    def is_alone(self, step: StepState, *, updates: bool, awaits_closure: bool = False) -> bool:
        """Return whether the run has not communicated in this step. Where that is still open, the last one decides."""
        components = self._components
        if components.ranks.size == 1:
            return False
        if not components.ranks.are_connected:
            return True
        if components.parallel.process_group is None or components.parallel.sharding.hides_gradients:
            return False
        if not updates:
            return bool(self._was_alone) or (step.gradients is None and not step.requested)
        if step.gradients is not None and not step.requested:
            self._was_alone = self._collectives is not None and self._collectives == self._count()
            self._has_averaged |= not self._was_alone
        elif self._has_averaged and not (step.requested or step.delimited or awaits_closure):
            return True  # an update with no backward pass
        return bool(self._was_alone)

    def report(self, step: StepState, fault: Finding | None) -> None:
        """Record a step that this rank has checked by itself, and has undone if it was a fault."""
        dropped = sum(len(each.drop.samples) for each in step.micro_batches if each.drop)
        if fault is None:
            self._count_update()
            if not any(each.drop for each in step.micro_batches):
                return
        rank, stops = self._components.ranks.rank, self._options.on_fault == "stop"
        outcome = f"not applied: {fault.harm}" if fault else "applied without its bad samples"
        incident = Incident(
            step=step.number,
            kind="fault",
            action="stop" if stops else "skip" if fault else "drop",
            message=f"A step that rank {rank} took alone, before step {self._components.shown(step.number)}, was "
            f"{outcome}.",
            ranks=[rank],
            diagnosis=fault.diagnosis if fault else None,
            dropped=0 if fault else dropped,
        )
        self._state.log.record(incident)
        if stops:
            self._state.stop = TrainingDiverged(str(incident), incident)

    def _count_update(self) -> None:
        self._state.log.note_update(landed=True)
        self._updates += 1
        if self._updates != _UPDATES_BEFORE_WARNING or self._has_averaged or not self._components.ranks.are_connected:
            return
        cause = RootCause(
            kind="replicas_differ",
            evidence=f"DDP has averaged no gradient in this rank's first {self._updates} updates.",
            fix="Call the DDP wrapper and not its .module, and leave no_sync() before the last backward pass.",
        )
        message, ranks = "This rank trains its own copy of the model.", [self._components.ranks.rank]
        step = self._state.counts["steps"]
        self._state.log.record(
            Incident(step=step, kind="warning", action="warn", message=message, ranks=ranks, root_cause=cause)
        )
