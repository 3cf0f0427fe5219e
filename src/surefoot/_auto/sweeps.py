"""A run may be one trial of a sweep, so unless the user asks for that, it does not end its script."""

import os
import sys
from functools import partial

from surefoot._auto.session import Session
from surefoot._auto.summary import Summary
from surefoot._guard import StepController
from surefoot._incidents.log import IncidentLog

_LIMITS = ("max_consecutive_skips", "max_skip_share", "max_rollbacks")
_SWEEP_MODULES = (
    *("optuna", "ray.tune", "hyperopt", "ax", "nni", "skopt", "skorch", "keras_tuner", "flaml", "smac", "nevergrad"),
    *("bayes_opt", "syne_tune", "orion", "wandb.agents.pyagent"),
)


def leave_script_running(controller: StepController) -> None:
    """Have a guard of `auto` report its run as lost where it would stop it."""
    session = Session.current
    if session and session.options["on_fault"] != "stop" and session.options.keys().isdisjoint(_LIMITS):
        controller.actions.leave_script_running(partial(_is_only_run, session.summary, controller.state.log))


def _is_only_run(summary: Summary, log: IncidentLog) -> bool:
    has_had_another = any(other is not log for other in summary.runs())
    return not (has_had_another or "WANDB_SWEEP_ID" in os.environ or any(map(sys.modules.get, _SWEEP_MODULES)))
