"""Callbacks for `Trainer`: the base class, a decorator for each hook, and checks of numerical health."""

from surefoot.callbacks._callback import Callback
from surefoot.callbacks._check_gradients import CheckGradients
from surefoot.callbacks._decorated import (
    add_to_loss,
    on_backward,
    on_checkpoint,
    on_criterion,
    on_criterion_validation,
    on_end,
    on_end_epoch,
    on_end_training,
    on_end_validation,
    on_forward,
    on_forward_validation,
    on_init,
    on_sample,
    on_sample_validation,
    on_start,
    on_start_epoch,
    on_start_training,
    on_start_validation,
    on_step_training,
    on_step_validation,
    once,
    once_per_epoch,
    only_if,
)
from surefoot.callbacks._enforce_finite import EnforceFinite
from surefoot.callbacks._state import State
from surefoot.callbacks._terminate_on_nan import TerminateOnNaN

__all__ = [
    "Callback",
    "CheckGradients",
    "EnforceFinite",
    "State",
    "TerminateOnNaN",
    "add_to_loss",
    "on_backward",
    "on_checkpoint",
    "on_criterion",
    "on_criterion_validation",
    "on_end",
    "on_end_epoch",
    "on_end_training",
    "on_end_validation",
    "on_forward",
    "on_forward_validation",
    "on_init",
    "on_sample",
    "on_sample_validation",
    "on_start",
    "on_start_epoch",
    "on_start_training",
    "on_start_validation",
    "on_step_training",
    "on_step_validation",
    "once",
    "once_per_epoch",
    "only_if",
]
