"""Reaches the Trainer, whose callbacks are given neither the batch nor the loss, and computes its loss."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from surefoot._distributed.parallel import SUPPORTED, unsupported_set_up
from surefoot._patching import ignore, wrap
from surefoot._replay.objects import objects_kept

# These step inside the backward pass, before a gradient can be judged.
_EARLY_OPTIMIZERS = {"LayerWiseDummyOptimizer": "a layer-wise optimizer", "Lomo": "LOMO", "AdaLomo": "AdaLOMO"}


def calling_trainer(callback: TrainerCallback) -> Any:
    """Return the Trainer that is calling this callback.

    Forward hooks would do without it, but they miss the labels under `compute_loss_func`, never see a loss
    that is computed outside the model, and break the graph of a compiled one.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and any(callback is own for own in caller.callback_handler.callbacks):
            return caller
    raise RuntimeError(f"{type(callback).__name__} works only among the callbacks of a transformers.Trainer")


def bare_optimizer(trainer: Any) -> Any:
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def refuse_unsupported(trainer: Any) -> None:
    name = unsupported_set_up([trainer.model_wrapped, trainer.optimizer])
    if name := name or _EARLY_OPTIMIZERS.get(type(bare_optimizer(trainer)).__name__):
        raise ValueError(f"surefoot cannot guard a run that uses {name}. It supports {SUPPORTED}.")


def training_loss(trainer: Any, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
    """Return the loss of prepared inputs as `training_step` computes it."""
    with trainer.compute_loss_context_manager():
        return trainer.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)


@contextmanager
def muted(trainer: Any) -> Iterator[None]:
    """Keep extra calls of `compute_loss` out of the logs and a subclass's totals, and away from other ranks.

    TRL's trainers gather their metrics in `compute_loss`, which would put all ranks in step for every replay.
    """
    with objects_kept([trainer]), ExitStack() as stack:
        wrap(trainer, "log", ignore)  # undone with the other attributes
        for collective in ("gather", "gather_for_metrics", "reduce", "pad_across_processes"):
            stack.callback(wrap(trainer.accelerator, collective, _on_this_rank))
        yield


def _on_this_rank(collective: object, value: Any, *args: Any, **kwargs: Any) -> Any:
    return value
