"""What is kept of one optimizer's recent past, so that there is something to compare trouble with."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from surefoot._checks.spike_window import SpikeWindow
from surefoot._checks.trend import LossTrend
from surefoot._checks.updates import Updates, last_updates
from surefoot._checks.wiring.memory import Wiring
from surefoot._compat import foreach
from surefoot._compat.graph_dtypes import dtypes_behind
from surefoot._detect import Detector, Event
from surefoot._options import Options
from surefoot._records import RootCause, StepMetrics
from surefoot._replay import RecordedStep
from surefoot._state.components import TrainingComponents
from surefoot._state.copies import copied_bytes
from surefoot._state.modules import modules_by_name, parameters_by_name, parameters_in
from surefoot._state.optimizer import parameters_of
from surefoot._stats.layers import LayerMonitor
from surefoot._step import StepState
from surefoot._tensors.layouts import PLAIN_TYPES, local

_GOOD_BATCHES = 3
# For all batches but that of the last update.
_EARLIER_BATCH_BYTES = 64 * 2**20
# Those that are on an accelerator get this share of the weights' size, and room for a few very small ones.
_SHARE_ON_DEVICE, _LEAST_BYTES_ON_DEVICE = 0.1, 2**18
# A larger model is never copied. Its last update is worked out from the optimizer's state instead.
_SMALL_MODEL_BYTES = 4 * 2**20
_DENSE_STEPS = 12
#: The backward passes whose graphs are searched for 16-bit values.
_PASSES_WITH_GRAPH_SEARCH = (1, 6)
#: A learning rate below this share of its peak is negative, and not just the last step of a decay.
NEGATIVE_RATE = -0.01


class Batch:
    """One micro-batch of this rank. Losses are scaled to those of a whole step, which sums its micro-batches."""

    def __init__(self, step: StepState, index: int = -1, value: str | None = None) -> None:
        self.step, self.weight = step.number, len(step.micro_batches)
        index = min(index, self.weight - 1) % self.weight
        self._micro_batch, self._value = step.micro_batches[index], value
        #: The same for the other ranks' micro-batches at this point.
        self.label = step.number, index, value or "loss"

    @property
    def recording(self) -> RecordedStep | None:
        if drop := self._micro_batch.drop:
            return drop.rest
        # The recorder's is preferred, since it also divides the loss as the loop did for gradient accumulation.
        recorded = self._micro_batch.recordings.get(self._value or "loss") or None
        return recorded if recorded or self.weight > 1 else next(iter(self._micro_batch.replays(self._value)), None)

    @cached_property
    def nbytes(self) -> int:
        return self._micro_batch.nbytes()

    @cached_property
    def is_on_device(self) -> bool:
        return self._micro_batch.is_on_device()

    @property
    def loss(self) -> float:
        """The loss that it had in the run. Reading it syncs the device."""
        loss = self._micro_batch.loss
        return math.nan if loss is None or self._micro_batch.error else float(loss) * self.weight


class WeightsCopy(NamedTuple):
    """The parameters before the update of `step`, and the usual loss at that time."""

    step: int
    loss: float
    values: list[Tensor]


class Reading(NamedTuple):
    """What a plateau scheduler was given, with the steps, the usual loss and the learning rate at that time."""

    metric: float
    steps: int
    loss: float
    rate: float


class History:
    """Its memory is bounded: a few batches, three copies of a small model, and a fixed number of samples."""

    def __init__(
        self,
        components: TrainingComponents,
        options: Options,
        optimizer: Optimizer,
        known: "list[weakref.ref[Optimizer]]",
        contained: Callable[..., Any],
    ) -> None:
        """`known` has the optimizers with a history. `contained(work, *args)` logs a failure and returns None."""
        self.components, self.options, self.contained, self.shown = components, options, contained, components.shown
        self._optimizer, self._known = weakref.ref(optimizer), known
        self.layers = LayerMonitor(components.ranks.size, components.parameters()[0].device)
        self.sampled_step: int | None = None
        #: The guard's own takes its place, and is shared by its optimizers.
        self.wiring = Wiring()
        #: The guard's own takes its place if this is the optimizer whose loss the guard judges.
        self.detector = Detector()
        self.trend, self.spikes = LossTrend(), SpikeWindow()
        #: Of the latest check before an update, and what the detector made of the latest step.
        self.metrics = StepMetrics(-1, None, None, None)
        self.event: Event | None = None
        self.good_batches: deque[Batch] = deque(maxlen=_GOOD_BATCHES)
        #: The run's first batch, for as long as the run may turn out to be worse than at its start.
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
        self._walked: object = None
        self._weight_bytes = 0
        self._wants_good_batch = self._is_over_budget = False
        #: The learning rates of the running update, as lowered after a rollback: their mean, and each group's.
        self._lr = 0.0
        self._lrs: list[Any] = []
        #: The last three values that their mean has had.
        self.rates: deque[float] = deque([math.nan] * 3, maxlen=3)
        self._dtypes: set[torch.dtype] = set()
        self._backward_passes = 0

        # What the checks remember.
        #: The step of the jump that began the present trouble, and its cause on this rank.
        self.trouble: tuple[int, RootCause | None] | None = None
        #: The step from which a jump is examined again, and the wait that led to it.
        self.next_jump = 0, 0
        self.has_diverged = False
        #: Whether a jump has shown signs of overwritten weights or of bad optimizer state.
        self.may_be_damaged = False
        self.concluded: dict[Hashable, Any] = {}
        #: The loss scales of the updates that the scaler has just dropped in a row.
        self.dropped_at: list[float] = []
        #: The cause of any other trouble for as long as gradients are not cleared.
        self.stale: RootCause | None = None
        #: By failure, the parameters that have been suspected of it, and those that are meant to be equal on all ranks.
        self.suspected: dict[str, set[str]] = {}
        self.replicated: set[str] | None = None
        #: The readings of each plateau scheduler, by its id.
        self.plateaus: dict[int, list[Reading]] = {}
        self.resumed_without_state = False
        #: Findings and suspicions that the other ranks have yet to hear of.
        self.pending: list[Any] = []
        self.any_rank_has_pending = False

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None  # a history is dropped with its optimizer
        return optimizer

    def uses(self, dtype: torch.dtype) -> bool:
        # A compiled model's graph does not show its dtypes.
        return dtype in self._dtypes or (dtype is torch.float16 and self.components.scaler is not None)

    def metrics_of(self, step: StepState) -> StepMetrics:
        return self.metrics if self.metrics.step == step.number else StepMetrics(step.number, None, None, None)

    def recorded_steps(self, step: StepState, value: str | None) -> dict[Hashable, RecordedStep]:
        """Return the batches that experiments can run, by their labels."""
        now = [Batch(step, index, value) for index in range(len(step.micro_batches))]
        batches = [self.first_batch, *self.good_batches, self.last_batch, *now]
        found = {batch.label: batch.recording for batch in batches if batch}
        return {} if self.components.parallel.sharding.is_flat else {key: each for key, each in found.items() if each}

    def backward_starting(self, loss: Tensor | None) -> None:
        """Call it when a sample is due. Those of the first steps also search the graph for 16-bit values."""
        self._backward_passes += 1
        if self._backward_passes in _PASSES_WITH_GRAPH_SEARCH and loss is not None:
            self._dtypes.update(self.contained(dtypes_behind, loss) or ())
            self._dtypes.update([parameter.dtype for parameter in self.components.parameters()])
        self.contained(self.layers.backward_starting)

    def measure(self) -> dict[str, Any]:
        """Return the slots for the check before an update, without a sync."""
        return {"pending": bool(self.pending)} | ({} if self.layers.wait else {"layers": self._sample()})

    def note_stats(
        self, optimizer: Optimizer, metrics: StepMetrics, slots: Mapping[str, Any], *, is_fault: bool
    ) -> None:
        """Take the slots back, before anything is done about the step."""
        self.metrics, self._lr = metrics, slots["all_lrs"] / len(optimizer.param_groups)
        self._lrs = slots.get("lrs") or list(map(methodcaller("get", "lr"), optimizer.param_groups))
        self.any_rank_has_pending = bool(slots["pending"])
        # `load_state_dict` replaces the optimizer's `state`.
        state, (before, had_any) = optimizer.state, self._state or (None, False)
        if state and state is not before:
            self.state_replaced = metrics.step, "loaded"
        elif had_any and not state:
            self.state_replaced = metrics.step, "emptied"
        self._state = state, bool(state)
        if "layers" in slots:
            self._add_sample(metrics, slots["layers"])
        self.layers.count_step()
        if self._lr != self.rates[-1]:
            if self._lr < NEGATIVE_RATE * self.trend.peak_lr <= self.rates[-1]:
                self.layers.sample_densely(1)
            self.rates.append(self._lr)
        if is_fault:  # the gradients are about to be dropped
            self.sample_now(metrics)

    def sample_now(self, metrics: StepMetrics) -> None:
        """Sample a troubled step, with a sync and a collective of its own, unless the weights are the same."""
        if self.sampled_step != metrics.step and not self.layers.is_sampled_twice_unchanged:
            self._add_sample(metrics, self.components.ranks.mean({"layers": self._sample()})["layers"])

    def _sample(self) -> Tensor:
        slot = self.contained(self._measure_layers)
        return self.layers.blank() if slot is None else slot

    def _measure_layers(self) -> Tensor:
        self.follow_parameters()
        return self.layers.measure()

    def _add_sample(self, metrics: StepMetrics, slot: list[float]) -> None:
        self.layers.add(metrics.step, slot, metrics.grad_norm)
        self.sampled_step = self.layers.samples[-1].step if self.layers.samples else None
        if self.layers.samples and not self.trend.steps:
            sample = self.layers.samples[-1]
            self.trend.first_order_change = math.hypot(*sample.grad_norm) * math.hypot(*sample.weight_norm)

    def begin_trouble(self, step: int, cause: RootCause | None) -> None:
        self.trouble = step, cause
        self.layers.sample_densely(_DENSE_STEPS)

    def forget_normal_levels(self) -> None:
        self.rewarmed_lr, self.trouble, self.has_diverged = 0.0, None, False
        self.concluded.clear()
        self.plateaus.clear()
        self.detector = Detector()
        self.trend, self._state = LossTrend(), (self.optimizer.state, bool(self.optimizer.state))
        self.good_batches.clear()
        self.first_batch = self.last_batch = self.first_weights = self.calm_weights = self.sampled_weights = None
        self.layers.restart()

    def accept_rise(self) -> None:
        """Take the present loss as usual, and the batches that come next as the good ones."""
        self.detector.accept_rise(loss := self.trend.recent_loss or 0.0)
        self.trend.level = loss
        self.trend.follow(self.detector)
        self.good_batches.clear()
        self.calm_weights = self.trouble = None
        self.layers.sample_densely(2)

    def follow_parameters(self) -> None:
        """Follow this optimizer's parameters. The first to step also follows those that no stepping optimizer holds."""
        known = [optimizer for reference in self._known if (optimizer := reference())]
        optimizers = known if known[0] is self.optimizer else None
        self.components.parallel.sharding.reshard()
        held, present = list(map(id, parameters_of(self.optimizer))), parameters_in(self.components.model)
        if (layout := (held, len(known), [*map(id, present)], [*map(type, present)])) == self._walked:
            return
        self._held, self._walked, self._weight_bytes = held, layout, copied_bytes(present)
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
        owners = [modules.get(name.rpartition(".")[0]) for name in self.layers.names]
        frozen = [any_training and owner is not None and not owner.training for owner in owners]
        return np.array([parameter.requires_grad for parameter in self.layers.parameters]) & ~np.array(frozen)

    def names(self, chosen: NDArray[Any]) -> tuple[str, ...]:
        """Return the names of the parameters that a mask or a list of indices selects."""
        return tuple(self.layers.names[index] for index in np.arange(len(self.layers.names))[chosen])

    def copy_weights(self) -> None:
        """Copy a small model, at a sample."""
        self._wants_good_batch = True
        parameters, trend, metrics = self.layers.parameters, self.trend, self.metrics
        if self.components.parallel.sharded:
            parameters = list(map(local, parameters))
        if not PLAIN_TYPES.issuperset(map(type, parameters)) or metrics.loss is None:
            return
        if sum(map(Tensor.numel, self.layers.parameters)) * 4 > _SMALL_MODEL_BYTES:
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

    def last_updates(self) -> Updates:
        """Yield each parameter with its last update, as far as the optimizer's state tells."""
        return last_updates(self.optimizer, [float(lr or 0.0) for lr in self._last_lrs])

    def exact_last_updates(self) -> Updates:
        """Do the same, from the copy of the weights if there is one from just before that update."""
        if (copy := self.sampled_weights) and self.last_batch and copy.step == self.last_batch.step:
            pairs = zip(self.layers.parameters, copy.values, strict=True)
            return ((p, partial(_change, p, old)) for p, old in pairs if p.requires_grad)
        return self.last_updates()

    def note_update(self, step: StepState, lr_scale: float) -> None:
        """Take in an update that has been applied, with what the guard multiplied its learning rate by."""
        metrics = self.metrics
        self.layers.count_update(self._lr)
        if self.trend.recent and lr_scale > self._lr_scale > 0:
            raised = (self.rewarmed_lr or self.trend.recent[-1].lr or 0.0) * lr_scale / self._lr_scale
            self.rewarmed_lr = min(raised, float(self._lrs[0] or 0.0))
        self._lr_scale, self._last_lrs = lr_scale, self._lrs
        self.last_batch = batch = Batch(step)
        if not self.trend.steps:
            self.first_batch = batch if 2 * batch.nbytes <= self._budget(batch) else None
        elif not (self.trend.is_starting or self.trend.level > self.trend.first):
            self.first_batch = None
        # A batch that is too large to keep is the good one for as long as it is the last.
        is_wanted = self._wants_good_batch or self._is_over_budget
        if is_wanted and metrics.loss is not None and self.trend.is_calm(metrics.loss):
            self._wants_good_batch = False
            self.good_batches.extend([batch] * (batch.recording is not None))
        elif not self._is_over_budget:
            return
        budget = self._budget(batch)
        while self.good_batches and self.good_batches[0] is not batch and self._kept_bytes() > budget:
            self.good_batches.popleft()
        self._is_over_budget = self._kept_bytes() > budget

    def note_step(self, metrics: StepMetrics) -> None:
        """Have the baseline take in a step that is over."""
        step, loss, grad_norm, _ = metrics
        had_baseline = self.detector.baseline.rows
        self.event = None if loss is None else self.detector.update(step, loss, grad_norm)
        if loss is not None and had_baseline and not (self.event or self.detector.baseline.rows):
            self.trend.start_again(loss)
            self.good_batches.clear()
            self.calm_weights = self.trouble = None
        self.trend.add(metrics, self.detector)

    def _budget(self, batch: Batch) -> float:
        share = max(_SHARE_ON_DEVICE * self._weight_bytes, _LEAST_BYTES_ON_DEVICE)
        return min(share, _EARLIER_BATCH_BYTES) if batch.is_on_device else _EARLIER_BATCH_BYTES

    def _kept_bytes(self) -> int:
        return sum(batch.nbytes for batch in {*self.good_batches, self.first_batch} if batch)


def _change(parameter: Tensor, before: Tensor) -> Tensor:
    return local(parameter).detach().float() - before
