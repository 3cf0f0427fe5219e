"""Finds independent models that share a backward pass and a guard, so that one's faults would stop them all."""

from collections.abc import Callable

from torch.optim import Optimizer

from surefoot._auto.models import parameter_ids, trains
from surefoot._guard.state import GuardState
from surefoot._state.components import TrainingComponents
from surefoot._state.modules import parameters_in
from surefoot._state.optimizer import gradients_of
from surefoot._step import StepState
from surefoot._tensors.scan import all_tensors_finite

_SKIPS_IN_A_ROW = 3


class Ensemble:
    """Is shown each rejected step of a guard with several models, while that still has its gradients."""

    def __init__(self, components: TrainingComponents, state: GuardState, divide: Callable[["Ensemble"], None]) -> None:
        self._components, self._state, self._divide = components, state, divide
        #: The first of the steps that have been skipped in a row, if it left some model finite gradients.
        self._first: StepState | None = None

    def __call__(self, step: StepState) -> None:
        if not (skipped := self._state.skips.in_a_row):
            gradients = (gradients_of(parameters_in(model)) for model in self._components.model.children())
            self._first = step if any(each and all_tensors_finite(each) for each in gradients) else None
        # In a GAN, a step is one optimizer's turn.
        is_shared = self._first and len(self._first.requested) == len(self._components.optimizers)
        if is_shared and skipped + 1 == _SKIPS_IN_A_ROW:
            self._divide(self)

    @property
    def steps(self) -> int:
        return self._state.counts["steps"]

    def by_model(self) -> list[list[Optimizer]]:
        """Return each model's optimizers, or nothing unless each optimizer trains exactly one."""
        optimizers, held = self._components.optimizers, list(map(parameter_ids, self._components.model.children()))
        if any(sum(trains(optimizer, ids) for ids in held) != 1 for optimizer in optimizers):
            return []
        return [[optimizer for optimizer in optimizers if trains(optimizer, ids)] for ids in held]
