"""The parts of a training run that the guard looks after, checked and unwrapped."""

import hashlib
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot._tensors.buffers import SavedBuffers
from surefoot._tensors.parallel import DataParallel, unsupported_set_up
from surefoot._tensors.ranks import Ranks
from surefoot._tensors.unwrapped import Models, as_module


class Run:
    """The models, optimizers, schedulers, scaler and ranks of one run."""

    def __init__(self, model: Models, optimizer: Any, scheduler: Any, scaler: Any, process_group: Any) -> None:
        given = _as_list(optimizer)
        _refuse_unsupported([model, *given])
        #: The model as it was passed, which is what a loss function expects.
        self.given_model = model
        self.model = as_module(model)
        _refuse_unsupported(list(self.model.modules()))
        self.optimizers = [_innermost(optimizer) for optimizer in given]
        if not given or len(set(map(id, self.optimizers))) < len(given):
            raise ValueError("pass at least one optimizer, and each only once")
        self._check_that_optimizers_train_the_model()
        self.schedulers = [self._checked(scheduler) for scheduler in _as_list(scheduler)]
        self.scaler = _enabled(getattr(given[0], "scaler", None) if scaler is None else scaler)
        #: Accelerate counts micro-batches itself, so repeating only one would shift its windows for good.
        self.counts_micro_batches = any(hasattr(optimizer, "gradient_state") for optimizer in given)

        self.buffers = SavedBuffers(self.model)
        self.parallel = DataParallel(self.model)
        self._first_parameter = self.parameters()[0]
        self.ranks = Ranks(process_group or self.parallel.process_group, self._first_parameter.device)
        self._check_that_ranks_train_one_model()

    def parameters(self) -> list[Tensor]:
        """Return the parameters that the optimizers hold now."""
        return [p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]]

    def gradients(self) -> list[Tensor]:
        return [gradient for parameter in self.parameters() if (gradient := parameter.grad) is not None]

    def named_parameters(self) -> dict[str, Tensor]:
        """Return the model's parameters, and any others that an optimizer holds, such as a temperature."""
        self.parallel.reshard()
        named: dict[str, Tensor] = dict(self.model.named_parameters())
        known = set(map(id, named.values()))
        others = [parameter for parameter in self.parameters() if id(parameter) not in known]
        return named | {f"optimizer.params.{index}": parameter for index, parameter in enumerate(others)}

    def reads_are_free(self) -> bool:
        """Return whether looking at a value needs neither a device sync nor a collective."""
        return self.ranks.size == 1 and self._first_parameter.is_cpu

    def drop_gradients(self) -> None:
        for parameter in self.named_parameters().values():
            parameter.grad = None
        self.parallel.drop_unreduced_gradients()

    def _check_that_optimizers_train_the_model(self) -> None:
        ours = set(map(id, self.model.parameters()))
        if ours.isdisjoint(map(id, self.parameters())):
            raise ValueError(
                "the optimizer holds none of the model's parameters. "
                "Pass the model that it trains, and build the optimizer after wrapping or sharding the model."
            )

    def _checked(self, scheduler: Any) -> Any:
        if not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
            raise TypeError(
                f"scheduler must have state_dict and load_state_dict, and a {type(scheduler).__name__} does not. "
                "For a plain schedule, pass surefoot.schedules.Scheduler(optimizer, schedule)."
            )
        driven = getattr(scheduler, "optimizer", None)
        if isinstance(driven, Optimizer) and _innermost(driven) not in self.optimizers:
            raise ValueError("the scheduler belongs to another optimizer than the guard's")
        return scheduler

    def _check_that_ranks_train_one_model(self) -> None:
        if self.ranks.size == 1:
            return
        names = hashlib.sha256(" ".join(self.named_parameters()).encode()).digest()
        if len(set(self.ranks.gather(names).values())) > 1:
            raise ValueError(
                "the ranks hold different models, as pipeline stages do, and pipeline parallelism is not "
                "supported. For runs that are independent of each other, give each its own process_group."
            )


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return list(value)
    return [] if value is None else [value]


def _innermost(optimizer: Any) -> Optimizer:
    """Look through the wrappers of Accelerate and Lightning, which take no hooks."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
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
        raise ValueError(f"surefoot cannot guard a run that uses {name}. It supports DDP and FSDP2 (fully_shard).")
