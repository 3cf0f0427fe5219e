"""Why a run went wrong, as opposed to where a bad value first appeared."""

import enum
from dataclasses import dataclass
from typing import Literal

RootCauseKind = Literal[
    "bad_data",
    "carried_state",
    "unsafe_op",
    "learning_rate",
    "growth",
    "precision",
    "optimizer_state",
    "weights_changed",
    "bad_weights",
    "no_gradient",
    "not_updated",
    "stale_gradients",
    "replicas_differ",
    "nondeterministic",
    "wrong_targets",
    "wrong_loss",
    "wrong_gradient",
    "leakage",
    "eval_mismatch",
    "ignores_input",
    "data_scale",
    "optimizer_settings",
    "not_loaded",
]
#: The causes for which no sample is to blame, whichever the step first fails on.
OF_THE_WHOLE_RUN = ("learning_rate", "growth", "weights_changed", "optimizer_state", "optimizer_settings", "data_scale")


class Rollback(enum.Enum):
    """Whether going back to a snapshot helps against a cause."""

    HELPS = enum.auto()
    WITH_LOWER_LR = enum.auto()
    WITH_SAME_LR = enum.auto()
    ONCE = enum.auto()
    NEVER = enum.auto()


@dataclass(frozen=True, kw_only=True)
class RootCause:
    """The cause of a fault, a loss spike, a divergence or a silent failure."""

    kind: RootCauseKind
    #: The modules or parameters where it starts, most likely first.
    names: tuple[str, ...] = ()
    evidence: str
    fix: str
    #: Whether an experiment on the recorded step ruled out the other causes.
    confirmed: bool = False
    #: For the kind "learning_rate", a rate that should be safe for the first parameter group, if one is known.
    suggested_lr: float | None = None

    def __str__(self) -> str:
        return f"Cause{' (confirmed)' * self.confirmed}: {self.evidence}\nFix: {self.fix}"
