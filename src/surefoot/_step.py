"""What is known of one training step. Only the guard's controller writes it; monitors and actions read it."""

import enum
import math
from dataclasses import dataclass, field
from typing import Literal
from weakref import ref

from torch.optim import Optimizer

from surefoot._recording import Recording
from surefoot._records import Diagnosis, RootCause, StepMetrics
from surefoot._state.batch import KeptBatch
from surefoot._tensors.losses import LossFunction
from surefoot._tensors.scan import DeferredScalar


class Phase(enum.Enum):
    #: The step is over, and the next has not begun.
    IDLE = enum.auto()
    #: Forward and backward passes are running.
    ACCUMULATING = enum.auto()
    #: An update has passed its check and is running.
    UPDATING = enum.auto()
    #: An optimizer has stepped or raised, or its GradScaler has dropped the update. Another may follow.
    APPLIED = enum.auto()
    #: No further update of this step goes ahead.
    REJECTED = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What a monitor found. It is the same on every rank."""

    kind: Literal["fault", "spike", "divergence", "warning"]
    #: What happened, as a clause: "the loss is NaN".
    harm: str
    #: False for a spike that is only worth recording.
    harmful: bool = True
    diagnosis: Diagnosis | None = None
    root_cause: RootCause | None = None
    #: Where an investigation has found no cause, what it ruled out.
    ruled_out: str = ""
    #: The ranks and the micro-batch where it began.
    ranks: tuple[int, ...] = ()
    micro_batch: int = -1
    #: The name of the observed value that is bad, if one is.
    value: str | None = None
    #: For a value that is not finite and does no harm, the line that computed it.
    place: str | None = None
    #: For a spike, whether gradient clipping has brought it down to the usual size.
    clipped: bool = False
    #: The step at which a divergence or a spike began.
    onset: int | None = None
    #: Whether parameters, optimizer state or buffers are still bad after the step was undone.
    damaged: bool = False
    #: Whether an update of this step has landed and could not be undone.
    applied: bool = False


@dataclass(slots=True)
class MicroBatch:
    """One forward and backward pass. Its values stay on the device until the step is checked."""

    #: The batch, and a way to compute its loss, where an adapter has them.
    batch: KeptBatch | None = None
    loss_fn: LossFunction | None = None
    #: The loss that the backward pass started from, without the loss scale.
    loss: DeferredScalar | None = None
    #: What `guard.observe` was given, by name.
    observed: list[tuple[str, DeferredScalar]] = field(default_factory=list)
    #: An error that a function would have raised over a bad value, had the recorder not stepped in.
    error: Exception | None = None
    #: Not finite if the recorder has kept such a value from a kernel on an accelerator.
    flags: list[DeferredScalar] = field(default_factory=list)
    #: How the loss, the error and each observed value were computed.
    recordings: dict[str, Recording] = field(default_factory=dict)
    #: This rank's squared gradient norm after the backward pass, before clipping and averaging.
    gradients: DeferredScalar | None = None
    #: Not finite if a buffer may have become non-finite by the end of this micro-batch.
    buffers: DeferredScalar = 0.0

    def replays(self, value: str | None = None) -> list[Recording]:
        """Return the ways to compute a value again, the loss by default: the adapter's, then the recorder's."""
        found = [recorded] if (recorded := self.recordings.get(name := value or "loss")) else []
        if self.loss_fn and self.batch and self.batch.is_recoverable():
            found.insert(
                name not in ("loss", "error"), Recording(self.batch.recover(), self.loss_fn, self.batch.rng_state)
            )
        return found

    def nbytes(self) -> int:
        """Return roughly the memory that its inputs keep alive."""
        recorded = self.recordings.get("loss")
        return self.batch.nbytes if self.batch and self.batch.holds_data else recorded.nbytes if recorded else 0

    def forget_inputs(self) -> None:
        """Let go of the inputs, unless they are already known to be bad."""
        if not any(isinstance(value, float) and not math.isfinite(value) for value in (self.loss, self.gradients)):
            self.batch, self.recordings = None, {}


@dataclass(slots=True)
class StepState:
    """A step: from its first forward pass to its last update, or as far as an adapter says."""

    number: int
    phase: Phase
    #: Whether an adapter says where batches start and end. Otherwise each update ends a step.
    delimited: bool = False
    #: The batch that is running, in a delimited step.
    batch: KeptBatch | None = None
    #: The passes that lead to the current update.
    micro_batches: list[MicroBatch] = field(default_factory=list)
    #: The optimizers that have been asked to step, and those of them whose update went ahead.
    requested: list[ref[Optimizer]] = field(default_factory=list)
    updated: list[ref[Optimizer]] = field(default_factory=list)
    #: Whether its first backward pass added to gradients from before the step, which no replay has.
    inherits_gradients: bool = False
    metrics: StepMetrics | None = None
    #: Why the step is rejected, and whether the policy has been applied to that.
    rejection: Finding | None = None
    decided: bool = False

    @property
    def optimizer(self) -> Optimizer | None:
        """The one that was last asked to step."""
        return self.requested[-1]() if self.requested else None

    def has_requested(self, optimizer: Optimizer | None) -> bool:
        return optimizer is not None and ref(optimizer) in self.requested

    @property
    def gradients(self) -> DeferredScalar | None:
        """The latest squared gradient norm before clipping, which covers the earlier micro-batches too."""
        for micro_batch in reversed(self.micro_batches):
            if micro_batch.gradients is not None:
                return micro_batch.gradients
        return None
