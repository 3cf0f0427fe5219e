"""The parts of a training run that the guard looks after, checked and unwrapped."""

import hashlib
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from surefoot._compat.data_parallel import FSDP2
from surefoot._compat.deepspeed import LossScale, ZeRO, engine_of, is_engine
from surefoot._compat.dispatch import is_dense
from surefoot._compat.gradient_hooks import acts_on_its_gradient
from surefoot._compat.heap import instances_of
from surefoot._distributed.parallel import SUPPORTED, DataParallel, ParallelModel, unsupported_set_up
from surefoot._distributed.ranks import Ranks, has_several_ranks
from surefoot._state.buffers import SavedBuffers
from surefoot._state.masks import WeightMasks
from surefoot._state.modules import Models, as_module, parameters_in, without_fsdp
from surefoot._state.optimizer import gradients_of, inner_optimizers, is_set, parameters_held_elsewhere, parameters_of
from surefoot._state.optimizer_set import OptimizerSet

# Their optimizers only pass calls on, and take no hooks.
_FRAMEWORKS = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


class TrainingComponents(ParallelModel):
    """The models, optimizers, schedulers, scaler and ranks of one run. Schedulers and the scaler may come later.

    The optimizers keep the guard alive, so they, and the schedulers that refer to them, are held weakly.
    """

    def __init__(
        self,
        model: Models | None,
        optimizer: Any,
        scheduler: Any = None,
        scaler: Any = None,
        process_group: Any = None,
        extra_state: Any = (),
    ) -> None:
        given = _as_list(optimizer)
        _refuse_unsupported([model, *given])
        self.given_model = model
        self.model = _as_module(model)
        _refuse_unsupported(list(self.model.modules()))
        if len(given) > 1 and step_in_backward(innermost := list(map(_innermost, given))):
            given = [OptimizerSet.of(innermost)]
        #: Stands for the optimizers of single parameters, for as long as one of them is alive.
        self.optimizer_set = given[0] if given and isinstance(given[0], OptimizerSet) else None
        #: By parameter id, the squared norms of the gradients that updates inside this backward pass have been given.
        self.used_gradients: dict[int, float] = {}
        self._optimizers = [ref(_innermost(optimizer)) for optimizer in given]
        self.has_one_optimizer = len(given) == 1
        _refuse_unsupported(self.parameters())
        if (engine := engine_of(self.model, self.optimizers)) is not None:
            _refuse_unsupported([engine])
        self.parallel = DataParallel(self.model if engine is None else engine)
        #: The DeepSpeed engine's side of the run, if there is one.
        self.zero = self.parallel.sharding if isinstance(self.parallel.sharding, ZeRO) else None
        if self.zero:
            self._take_engine(self.zero)
        if not given or len(set(map(id, self.optimizers))) < len(given):
            raise ValueError("pass at least one optimizer, and each only once")
        self._check_that_optimizers_train_the_model()
        self._schedulers = [ref(self._checked(scheduler)) for scheduler in _as_list(scheduler)]
        self.were_schedulers_given = bool(self._schedulers)
        scaler = _enabled(getattr(given[0], "scaler", None) if scaler is None else scaler)
        self.scaler: torch.amp.GradScaler | LossScale | None = self.zero.scaler if self.zero else scaler
        self.extra_state = [_with_state_dict("extra_state", part) for part in _as_list(extra_state)]

        self.buffers = SavedBuffers(self.model)
        self.masks = WeightMasks()
        #: False while the gradients are known to have been allocated by this step's own backward pass.
        self.has_static_gradients = True
        #: Whether the loop has launched a CUDA graph, whose passes are not seen.
        self.runs_in_graph = False
        #: Whether the guard records its steps and may replay them.
        self.replays_steps = False
        #: An adapter turns this off where a recorded call cannot be made again.
        self.keeps_recordings = False
        self._first_parameter = self.leaves()[0]
        self.ranks = Ranks(process_group or self.parallel.process_group, self._first_parameter.device)
        self._owned: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
        #: What messages call step 0, so that they agree with a framework's own logs.
        self.first_step_number = 0
        #: The step at which the run was resumed from a checkpoint, where that is known.
        self.resumed_at: int | None = None
        self._check_that_ranks_train_one_model()

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(filter(is_set, map(ref.__call__, self._optimizers)))

    @property
    def stepped_optimizers(self) -> list[Optimizer]:
        """Those whose `step` the loop calls."""
        return self.optimizer_set.members if self.optimizer_set else self.optimizers

    @property
    def schedulers(self) -> list[Any]:
        """Those that were given, or else those that have been found."""
        return list(filter(is_set, map(ref.__call__, self._schedulers)))

    @property
    def given_schedulers(self) -> list[Any]:
        return self.schedulers if self.were_schedulers_given else []

    def _take_engine(self, zero: ZeRO) -> None:
        zero.check()
        if self.optimizers != [zero.optimizer]:
            raise ValueError("under DeepSpeed, a guard takes one engine and that engine's optimizer")
        self.model = zero.engine.module
        parameters_held_elsewhere[zero.optimizer] = zero.master_weights()

    def owns(self, module: nn.Module) -> bool:
        """Return whether a module is the model, a part of it, or a wrapper around it."""
        if not isinstance(module, Hashable):
            return False
        if (owned := self._owned.get(module)) is None:
            ours = set(map(id, self.model.modules()))
            owned = self._owned[module] = not ours.isdisjoint(map(id, module.modules()))
            if owned and not self.zero and any(map(is_engine, module.modules())):
                raise ValueError("build the guard after deepspeed.initialize, and pass it the engine and its optimizer")
            # The guard may have been given the model inside a DDP or FSDP1 wrapper.
            is_wrapper = owned and id(module) not in ours and not self.zero and self.parallel.process_group is None
            if is_wrapper and (parallel := DataParallel(module)).is_used:
                self.parallel = parallel
        return owned

    def shown(self, step: int) -> int:
        """Return a step's number as messages give it."""
        return step + self.first_step_number

    def is_training(self) -> bool:
        several = isinstance(self.model, (nn.ModuleList, nn.ModuleDict)) and len(self.model)
        return any(module.training for module in self.model.children()) if several else self.model.training

    def add_scheduler(self, scheduler: LRScheduler) -> None:
        if not (self.given_schedulers or any(scheduler is known for known in self.schedulers)):
            self._schedulers.append(ref(scheduler))

    def find_schedulers(self) -> None:
        """Look for schedulers that have not stepped yet. An optimizer does not know them, so this walks the heap."""
        if not self.schedulers and any("initial_lr" in each.param_groups[0] for each in self.optimizers):
            found = [each for each in instances_of(LRScheduler) if getattr(each, "optimizer", None) in self.optimizers]
            if len(found) == 1:  # several would have no fixed order, and some may be parts of another
                self.add_scheduler(found[0])

    def refuse_join(self) -> None:
        if self.ranks.size > 1 and self.parallel.joined:
            raise ValueError(
                "surefoot cannot guard a run that uses DDP's Join, since a rank that has joined does not take part in "
                "the guard's check. Give every rank the same number of batches, as DistributedSampler does."
            )

    def parameters(self) -> list[Tensor]:
        """Return the parameters that the optimizers hold now."""
        if self.has_one_optimizer and (only := self._optimizers[0]()) is not None:
            return parameters_of(only)
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    def leaves(self) -> list[Tensor]:
        """Return the trained tensors to which a backward pass gives gradients."""
        return self.zero.leaves() if self.zero else self.parameters()

    def trained(self, leaves: list[Tensor]) -> list[Tensor]:
        return self.leaves()

    def gradients(self) -> list[Tensor]:
        return gradients_of(self.leaves())

    def named_parameters(self) -> dict[str, Tensor]:
        """Return the model's parameters, and any others that an optimizer holds. `working_copies` are left out."""
        self.parallel.sharding.reshard()
        own = self.zero.split_parameters(self.model)[1].items() if self.zero else self.model.named_parameters()
        named: dict[str, Tensor] = {without_fsdp(name): parameter for name, parameter in own}
        known = set(map(id, named.values()))
        others = [parameter for parameter in self.parameters() if id(parameter) not in known]
        return named | {f"optimizer.params.{index}": parameter for index, parameter in enumerate(others)}

    def working_copies(self) -> dict[str, Tensor]:
        """Return the model's weights that each update overwrites from the optimizer's own."""
        return self.zero.split_parameters(self.model)[0] if self.zero else {}

    def reads_are_free(self) -> bool:
        """Return whether looking at a value needs neither a device sync nor a collective."""
        return self.ranks.size == 1 and self._first_parameter.is_cpu

    @property
    def reads_shards(self) -> bool:
        """Whether a step reads only its shard of the averaged gradient, and leaves the rank at fault to a replay."""
        return self.replays_steps and isinstance(self.parallel.sharding, FSDP2)

    def is_static(self, gradient: Tensor) -> bool:
        """Return whether something, such as a CUDA graph or a flat buffer, may rely on a gradient's address."""
        is_ordinary = type(gradient) is Tensor and is_dense(gradient) and not self.parallel.sharding.hides_gradients
        return is_ordinary and self.has_static_gradients

    def drop_gradients(self) -> None:
        """Free the gradients, and zero those that are static."""
        for parameter in () if self.zero else self.named_parameters().values():  # an engine keeps buffers in `.grad`
            if parameter.grad is not None and self.is_static(parameter.grad):
                parameter.grad.detach().zero_()
            else:
                parameter.grad = None
        self.parallel.drop_unreduced_gradients()

    def _check_that_optimizers_train_the_model(self) -> None:
        if not self.leaves():
            raise ValueError(
                "the optimizer holds no parameters, so nothing is trained. Check that the whole model, with any "
                "adapter, was not frozen before the optimizer was built."
            )
        trainable = any(parameter.requires_grad for parameter in parameters_in(self.model))
        over_bare_tensors = not (trainable and all(isinstance(p, nn.Parameter) for p in self.parameters()))
        if not over_bare_tensors and set(map(id, parameters_in(self.model))).isdisjoint(map(id, self.parameters())):
            raise ValueError(
                "the optimizer holds none of the model's parameters. "
                "Pass the model that it trains, and build the optimizer after wrapping or sharding the model."
            )

    def _checked(self, scheduler: Any) -> Any:
        advice = " For a plain schedule, pass surefoot.schedules.Scheduler(optimizer, schedule)."
        _with_state_dict("scheduler", scheduler, advice)
        driven = getattr(scheduler, "optimizer", None)
        if isinstance(driven, Optimizer) and not self._is_guarded(_innermost(driven)):
            raise ValueError("the scheduler belongs to another optimizer than the guard's")
        return scheduler

    def _is_guarded(self, optimizer: Optimizer) -> bool:
        return any(optimizer is own or optimizer in inner_optimizers(own) for own in self.optimizers)

    def _check_that_ranks_train_one_model(self) -> None:
        """DDP has checked its own group, and one of its ranks may be building this guard alone."""
        if self.ranks.size == 1 or (self.ranks.group is not None and self.ranks.group is self.parallel.process_group):
            return
        names = hashlib.sha256(" ".join(self.named_parameters()).encode()).digest()
        if len(set(self.ranks.gather(names).values())) > 1:
            raise ValueError(
                "the ranks hold different models, as pipeline stages do, and pipeline parallelism is not "
                "supported. For runs that are independent of each other, give each its own process_group."
            )


def step_in_backward(optimizers: list[Optimizer]) -> bool:
    """Return whether each optimizer has one parameter, with a hook that may step it, in a run of one process."""
    held = list(map(parameters_of, optimizers))
    return not has_several_ranks() and all(len(each) == 1 and acts_on_its_gradient(each[0]) for each in held)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return list(value)
    return [] if value is None else [value]


def _as_module(model: Any) -> nn.Module:
    """An optimizer over bare tensors needs no model."""
    has_none = all(isinstance(part, Tensor) for part in _as_list(model))
    return nn.ModuleList() if has_none else as_module(model)


def _with_state_dict(name: str, part: Any, advice: str = "") -> Any:
    if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
        raise TypeError(
            f"{name} must have state_dict and load_state_dict, and a {type(part).__name__} does not.{advice}"
        )
    return part


def _innermost(optimizer: Any) -> Optimizer:
    """Look through wrappers that are not optimizers in their own right, as Lookahead is."""
    while hasattr(getattr(optimizer, "optimizer", None), "param_groups"):
        of_framework = any(kind.__module__.startswith(_FRAMEWORKS) for kind in type(optimizer).__mro__)
        if isinstance(optimizer, Optimizer) and hasattr(optimizer, "param_groups") and not of_framework:
            break
        optimizer = optimizer.optimizer
    _refuse_unsupported([optimizer])
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {type(optimizer).__name__}")
    return optimizer


def _enabled(scaler: Any) -> torch.amp.GradScaler | None:
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")
    return scaler if scaler is not None and scaler.is_enabled() else None


def _refuse_unsupported(parts: list[Any]) -> None:
    if name := unsupported_set_up(parts):
        raise ValueError(f"surefoot cannot guard a run that uses {name}. It supports {SUPPORTED}.")
