"""Follows a loop that launches a CUDA graph, in which passes and updates run without Python."""

from collections.abc import Callable
from weakref import WeakSet

from torch import Tensor

from surefoot._guard.boundaries import AroundBatches
from surefoot._guard.phases import Phases
from surefoot._recording import recorder
from surefoot._state.checksums import checksums
from surefoot._state.optimizer import parameters_of
from surefoot._step import UPDATING

CAPTURED = (
    "optimizer.step() is captured in a CUDA graph, which no hook can see or withhold. "
    "To guard it, capture only the forward and backward passes."
)


class GraphLaunches:
    def __init__(self, phases: Phases, batches: AroundBatches) -> None:
        self._phases, self._batches = phases, batches
        self._seen: WeakSet[object] = WeakSet()

    def starting(self, graph: object) -> Callable[[], bool]:
        """Begin a step, as a forward pass does. Return what tells afterwards whether the graph holds an update."""
        phases = self._phases
        if phases.step.phase is UPDATING:
            return bool
        with recorder.paused():
            phases.components.runs_in_graph = True
            self._batches.current().before_pass(exact=True)
            if graph in self._seen:
                return bool
            self._seen.add(graph)
            before = checksums(witnesses := self._witnesses())
        return lambda: checksums(witnesses) != before

    def _witnesses(self) -> list[Tensor]:
        """Return a few tensors of each optimizer, of which an update changes at least one.

        Its state is preferred, since a graph may change the weights without being an update, as by clamping them.
        """
        found = []
        for optimizer in self._phases.components.optimizers:
            for parameter in [p for p in parameters_of(optimizer) if p.requires_grad][-2:]:
                state = optimizer.state.get(parameter, {})
                found += [value for value in state.values() if isinstance(value, Tensor)] or [parameter]
        return found
