"""What is kept of one optimizer's recent past, so that there is something to compare trouble with."""

import weakref
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from surefoot._causes.experiments import Batch
from surefoot._causes.updates import last_updates
from surefoot._compat import foreach
from surefoot._monitors.layers import LayerMonitor
from surefoot._monitors.trend import LossTrend
from surefoot._records import StepMetrics
from surefoot._state.components import TrainingComponents
from surefoot._state.modules import modules_by_name, parameters_by_name
from surefoot._state.optimizer import parameters_of
from surefoot._step import StepState
from surefoot._tensors.layouts import PLAIN_TYPES

_GOOD_BATCHES = 3
# For all batches but that of the last update.
_EARLIER_BATCH_BYTES = 64 * 2**20
# A larger model is never copied. Its last update is worked out from the optimizer's state instead.
_SMALL_MODEL_BYTES = 4 * 2**20
# Walking the model costs as much as a sample does, and its parameters are seldom replaced.
_SAMPLES_PER_WALK = 8


class WeightsCopy(NamedTuple):
    """The parameters before the update of `step`, and the usual loss at that time."""

    step: int
    loss: float
    values: list[Tensor]


class History:
    """Its memory is bounded: a few batches, three copies of a small model, and a fixed number of samples."""

    def __init__(self, components: TrainingComponents, optimizer: Optimizer) -> None:
        self.components, self._optimizer = components, weakref.ref(optimizer)
        self.layers = LayerMonitor(components.ranks.size, components.parameters()[0].device)
        self.trend = LossTrend()
        self.good_batches: deque[Batch] = deque(maxlen=_GOOD_BATCHES)
        #: The run's first batch, for as long as its start may turn out to have failed.
        self.first_batch: Batch | None = None
        #: The batch and the learning rates of the last update.
        self.last_batch: Batch | None = None
        self._last_lrs: list[Any] = []
        #: Copies from the first sample, the latest sample of a calm step, and the latest sample.
        self.first_weights: WeightsCopy | None = None
        self.calm_weights: WeightsCopy | None = None
        self.sampled_weights: WeightsCopy | None = None
        #: The step at which the optimizer's state was last found loaded or emptied, and which of those it was.
        self.state_replaced: tuple[int, str] | None = None
        #: The learning rate that the guard's own warm-up after a rollback has reached, or 0.
        self.rewarmed_lr = 0.0
        #: What the guard multiplied the scheduled learning rate by in the last update.
        self._lr_scale = 1.0
        self._state: tuple[Any, bool] | None = None
        self._held: list[int] = []
        self._samples_since_walk = 0
        self._wants_good_batch = self._is_over_budget = False

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None  # a history is dropped with its optimizer
        return optimizer

    def forget_normal_levels(self) -> None:
        self.rewarmed_lr = 0.0
        self.trend, self._state = LossTrend(), (self.optimizer.state, bool(self.optimizer.state))
        self.good_batches.clear()
        self.first_batch = self.last_batch = self.first_weights = self.calm_weights = self.sampled_weights = None
        self.layers.restart()

    def accept_rise(self) -> None:
        """Take the present loss as usual, and the batches that come next as the good ones."""
        self.trend.accept_rise()
        self.good_batches.clear()
        self.calm_weights = None
        self.layers.sample_densely(2)

    def follow_parameters(self, optimizers: list[Optimizer] | None) -> None:
        """Follow this optimizer's parameters and, given all `optimizers`, those that none of them holds."""
        held = list(map(id, parameters_of(self.optimizer)))
        self._samples_since_walk += 1
        if held == self._held and self._samples_since_walk < _SAMPLES_PER_WALK:
            return
        self._held, self._samples_since_walk = held, 0
        # A flat shard is no layer, and differs from rank to rank.
        everything = {} if self.components.parallel.sharding.is_flat else self.components.named_parameters()
        names = {id(p): name for name, p in reversed(parameters_by_name(self.components.model).items())}
        others = [p for other in optimizers for p in parameters_of(other)] if optimizers else everything.values()
        foreign = set(map(id, others)).difference(held)
        named = {
            names.get(id(p), name): p
            for name, p in everything.items()
            if id(p) not in foreign and not is_lazy(p) and not p.is_meta
        }
        if list(map(id, named.values())) != list(map(id, self.layers.parameters)):
            self.first_weights = self.calm_weights = self.sampled_weights = None
            vars(self).pop("is_matrix", None)
        self.layers.follow(named)

    @cached_property
    def is_matrix(self) -> NDArray[np.bool_]:
        return np.array([parameter.dim() > 1 for parameter in self.layers.parameters])

    def is_held(self) -> NDArray[np.bool_]:
        """Return, for each parameter, whether the optimizer holds it."""
        held = set(self._held)
        return np.array([id(parameter) in held for parameter in self.layers.parameters])

    def is_in_training(self) -> NDArray[np.bool_]:
        """Return whether each parameter is meant to learn: it requires a gradient, and was not put in eval mode."""
        modules = modules_by_name(self.components.model)
        any_training = any(module.training for module in modules.values())
        owners = (modules.get(name.rpartition(".")[0]) for name in self.layers.names)
        frozen = [any_training and owner is not None and not owner.training for owner in owners]
        return np.array([parameter.requires_grad for parameter in self.layers.parameters]) & ~np.array(frozen)

    def names(self, chosen: NDArray[Any]) -> tuple[str, ...]:
        """Return the names of the parameters that a mask or a list of indices selects."""
        return tuple(self.layers.names[index] for index in np.arange(len(self.layers.names))[chosen])

    def note_state(self, step: int) -> None:
        """Notice `load_state_dict`, which replaces the optimizer's `state`, and a state that was emptied."""
        state = self.optimizer.state
        before, had_any = self._state or (None, False)
        if state and state is not before:
            self.state_replaced = step, "loaded"
        elif had_any and not state:
            self.state_replaced = step, "emptied"
        self._state = state, bool(state)

    def note_sample(self, metrics: StepMetrics) -> None:
        """Copy a small model. Call it last before the update, since experiments want the earlier copies."""
        self._wants_good_batch = True
        parameters, trend = self.layers.parameters, self.trend
        if not PLAIN_TYPES.issuperset(map(type, parameters)) or metrics.loss is None:
            return
        if sum(map(Tensor.numel, parameters)) * 4 > _SMALL_MODEL_BYTES:
            return
        if self.sampled_weights and [v.shape for v in self.sampled_weights.values] != [p.shape for p in parameters]:
            self.first_weights = self.calm_weights = self.sampled_weights = None  # a layer was resized in place
        kept = (self.first_weights, self.calm_weights if not trend.is_calm(metrics.loss) else None)
        old = self.sampled_weights
        reusable = old is not None and all(old is not copy for copy in kept)
        with torch.no_grad():
            values = old.values if old and reusable else [torch.empty_like(p) for p in parameters]
            foreach.copy(values, parameters)
        self.sampled_weights = WeightsCopy(metrics.step, trend.level if trend.steps else metrics.loss, values)
        self.first_weights = self.first_weights or self.sampled_weights
        if trend.is_calm(metrics.loss):
            self.calm_weights = self.sampled_weights

    def last_updates(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each parameter with its last update, as far as the optimizer's state tells."""
        return last_updates(self.optimizer, [float(lr or 0.0) for lr in self._last_lrs])

    def _note_lrs(self, lrs: list[Any]) -> None:
        scheduled = self.optimizer.param_groups[0].get("lr")
        scale = 1.0 if lrs[0] is scheduled or not scheduled else float(lrs[0]) / float(scheduled)
        if self.trend.recent and scale > self._lr_scale > 0:
            raised = (self.rewarmed_lr or self.trend.recent[-1].lr or 0.0) * scale / self._lr_scale
            self.rewarmed_lr = min(raised, float(lrs[0]))
        self._lr_scale = scale
        self._last_lrs = [lr.clone() if isinstance(lr, Tensor) else lr for lr in lrs]  # a scheduler writes in place

    def note_update(self, step: StepState, metrics: StepMetrics, lrs: list[Any]) -> None:
        """Take in an update that has been applied with `lrs`. The groups hold the scheduled rates again by now."""
        self._note_lrs(lrs)
        is_calm = metrics.loss is not None and self.trend.is_calm(metrics.loss)
        self.trend.add(metrics)
        self.last_batch = batch = Batch(step)
        if self.trend.steps == 1 or not self.trend.is_starting:
            self.first_batch = batch if self.trend.is_starting and 2 * batch.nbytes <= _EARLIER_BATCH_BYTES else None
        # A batch that is too large to keep is the good one for as long as it is the last.
        if (self._wants_good_batch or self._is_over_budget) and is_calm:
            self._wants_good_batch = False
            self.good_batches.extend([batch] * (batch.recording is not None))
        elif not self._is_over_budget:
            return
        while self.good_batches and self.good_batches[0] is not batch and self._kept_bytes() > _EARLIER_BATCH_BYTES:
            self.good_batches.popleft()
        self._is_over_budget = self._kept_bytes() > _EARLIER_BATCH_BYTES

    def _kept_bytes(self) -> int:
        return sum(batch.nbytes for batch in {*self.good_batches, self.first_batch} if batch)
