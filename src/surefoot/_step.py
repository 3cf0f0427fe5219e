"""What is known of one training step. Only the guard writes it; checks read it."""

import enum
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer

from surefoot._diagnosis.batch_dim import NO_SAMPLES, Layout
from surefoot._recording import Recording
from surefoot._records import Diagnosis, RootCause, StepMetrics
from surefoot._records.text import counted, first_line
from surefoot._replay import RecordedStep
from surefoot._state.batch import KeptBatch
from surefoot._tensors.losses import LossFunction
from surefoot._tensors.scan import DeferredScalar, read


class Phase(enum.IntEnum):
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


IDLE, ACCUMULATING, UPDATING, APPLIED, REJECTED = Phase
_NEXT_PHASES = {
    IDLE: (),
    ACCUMULATING: (UPDATING, APPLIED, REJECTED, IDLE),
    # A closure computes the loss again, and may have it checked again.
    UPDATING: (APPLIED, REJECTED, ACCUMULATING, UPDATING),
    # Another optimizer's turn, with or without a loss of its own.
    APPLIED: (IDLE, ACCUMULATING, UPDATING, APPLIED, REJECTED),
    REJECTED: (IDLE,),
}
#: A step ends after this many micro-batches, even if no optimizer has stepped.
MAX_MICRO_BATCHES = 1024
#: Tests set this. In a user's run, a mistake of the guard's must not end training.
RAISES_ON_ILLEGAL_TRANSITION = False


class Risk(enum.IntEnum):
    #: Finite inputs give finite results, so a healthy step needs no second sync or collective.
    NONE = 0
    #: The results are scanned.
    UNKNOWN = 1
    #: The parameters and state are copied first, and the results are scanned.
    HIGH = 2


class StepStats(NamedTuple):
    """What all ranks know after the sync."""

    #: The one whose update is checked. None for a check of the forward passes alone.
    optimizer: ref[Optimizer] | None
    metrics: StepMetrics
    #: The norm of the gradient as the optimizer gets it.
    applied_norm: float | None
    #: Whether the update may harm the state. Large finite values look the same, so an exact look must settle it.
    suspicious: bool
    #: Whether a loss, a metric or a gradient before clipping is not finite, which need not reach the state.
    has_bad_value: bool
    gradients_matter: bool
    #: Whether a GradScaler is about to drop this update, and its scale.
    overflow: bool
    scale: float
    risk: Risk
    #: False where an earlier optimizer of the step has had these gradients checked.
    is_new: bool


class LeftOut(NamedTuple):
    """What a step is applied without: single samples, and whole micro-batches out of all that it has."""

    samples: int
    micro_batches: int
    out_of: int

    def __str__(self) -> str:
        parts = [counted(self.samples, "sample")] * bool(self.samples)
        parts += [f"{self.micro_batches} of its {self.out_of} micro-batches"] * bool(self.micro_batches)
        return " and ".join(parts)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What a check found. It is the same on every rank."""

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
    #: For a suspicion that turned out healthy, the number of replays that showed it.
    cleared_by: int | None = None
    #: The step at which a divergence or a spike began.
    onset: int | None = None
    #: Whether parameters, optimizer state or buffers are still bad after the step was undone.
    damaged: bool = False
    #: Whether an update of this step has landed and could not be undone.
    applied: bool = False
    #: For a step that is applied without some samples, how many in all, and how they were left out.
    dropped: int = 0
    left_out: LeftOut | None = None
    #: Where too many samples have been dropped, a sentence that says so.
    past_limit: str = ""

    @property
    def is_harmless_value(self) -> bool:
        """Whether it warns of a NaN or an infinity that spoils no update."""
        return self.kind == "warning" and bool(self.diagnosis and self.diagnosis.harm)


class BackwardCall(NamedTuple):
    """How a backward pass was started."""

    #: Shares its memory with the loop's loss.
    loss: Tensor
    #: Multiplies a loss by the loss scale.
    scale: Callable[[Tensor], Tensor] | None
    run: Callable[[Tensor], None]
    sync_settings: tuple[list[bool], object]

    def zero_loss(self, recording: Recording | None) -> None:
        """Give the loop a loss of zero, in its terms too, for a pass that is left out."""
        self.loss.data.zero_()
        if recording:
            recording.set_loss(None)


BAD_GRADIENT = "a gradient is not finite"


@dataclass(kw_only=True)
class Drop:
    """What one micro-batch has done without."""

    #: What its samples would have caused, as a clause, if that is no bad loss.
    harm: str
    #: The whole micro-batch, if it can be replayed, and where its samples are.
    whole: RecordedStep | None
    layout: Layout = NO_SAMPLES
    #: The bad samples, as far as they are known.
    samples: list[int] = field(default_factory=list)
    #: What was run in its place. None if all of it was left out.
    rest: RecordedStep | None = None
    #: The micro-batch as it first ran.
    original: "MicroBatch | None" = None
    is_counted: bool = False

    @property
    def kept(self) -> list[int]:
        return sorted(set(range(self.layout.size)).difference(self.samples))


@dataclass(slots=True, eq=False)
class MicroBatch:
    """One forward and backward pass. Its values stay on the device until the step is checked."""

    #: The batch, and a way to compute its loss, where an adapter has them.
    batch: KeptBatch | None = None
    loss_fn: LossFunction | None = None
    #: What that loss is divided by, in turn, before the loss scale and the backward pass, if the adapter knows.
    divisors: tuple[int, ...] = ()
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
    #: None if it cannot be made again.
    backward: BackwardCall | None = None
    #: That of the model's first input.
    input_shape: tuple[int, ...] = ()
    #: The parameters, limit, result and `foreach` of each clipping by norm that followed it.
    clippings: tuple[tuple[Any, Any, Tensor, bool | None], ...] = ()
    #: Samples that have been seen to fail, before it was known that the step would.
    suspects: Sequence[int] = ()
    drop: Drop | None = None

    def following(self, batch: KeptBatch | None) -> "MicroBatch":
        return MicroBatch(batch, self.loss_fn)

    def do_without(self, drop: Drop, own_loss: DeferredScalar | None) -> None:
        """Forget the values of the samples that are dropped. `own_loss` is the loss that it had with them."""
        drop.original = self.drop.original if self.drop else replace(self, loss=own_loss)
        self.drop, self.observed, self.error, self.flags = drop, [], None, []
        self.loss = self.loss if drop.rest else None

    def was_rejected(self) -> bool:
        """Return whether a function would have raised, so that the pass has gone on with stand-in values."""
        return self.error is not None or not math.isfinite(sum(read(self.flags)))

    def has_bad_gradients(self) -> bool:
        return self.gradients is not None and not math.isfinite(self.gradients)

    def bad_value(self) -> tuple[str, str] | None:
        """Return the name of the first value that is bad, and the harm."""
        if error := self.error:
            return "error", f'the forward pass raised "{first_line(error).rstrip(".:")}"'
        values = self.observed + ([] if self.loss is None else [("loss", self.loss)])
        for (name, _), value in zip(values, read([value for _, value in values]), strict=True):
            if not math.isfinite(value):
                label = "the loss" if name == "loss" else f"the metric {name}"
                return name, f"{label} is {'NaN' if math.isnan(value) else f'{value:+}'}"
        if not math.isfinite(sum(read(self.flags))):
            return "loss", "a function was given a value that it would have rejected"
        return None

    def replays(self, value: str | None = None) -> list[RecordedStep]:
        """Return the ways to compute a value again, the loss by default: the adapter's, then the recorder's."""
        if self.drop:
            return [self.drop.rest] if self.drop.rest else []
        # A rank that had no error takes part in another's replay with its loss.
        name = "loss" if value is None or (value == "error" and value not in self.recordings) else value
        found: list[RecordedStep] = [recorded] if (recorded := self.recordings.get(name)) else []
        if self.loss_fn and self.batch and self.batch.is_recoverable():
            found.insert(
                name not in ("loss", "error"), RecordedStep(self.batch.recover(), self.loss_fn, self.batch.rng_state)
            )
        return found

    def nbytes(self) -> int:
        """Return roughly the memory that its inputs keep alive."""
        recorded = self.recordings.get("loss")
        return self.batch.nbytes if self.batch and self.batch.holds_data else recorded.nbytes if recorded else 0

    def is_on_device(self) -> bool:
        """Return whether that memory is an accelerator's."""
        recorded = self.recordings.get("loss")
        return (
            self.batch.is_on_device
            if self.batch and self.batch.holds_data
            else bool(recorded and recorded.is_on_device)
        )

    def forget_inputs(self) -> None:
        """Let go of the inputs, unless they are already known to be bad."""
        if not self.drop and not any(
            isinstance(value, float) and not math.isfinite(value) for value in (self.loss, self.gradients)
        ):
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
    #: Whether more members of an `OptimizerSet` may step, so that an update does not end it.
    awaits_updates: bool = False
    #: Whether its first backward pass added to gradients from before the step, which no replay has.
    inherits_gradients: bool = False
    #: The latest squared gradient norm before clipping, which covers the earlier micro-batches too.
    gradients: DeferredScalar | None = None
    #: The same after clipping, where that is known without reading the gradients again.
    clipped_gradients: DeferredScalar | None = None
    #: Of the latest check, and of the optimizer that the history of the run follows.
    stats: StepStats | None = None
    metrics: StepMetrics | None = None
    #: Why the step is rejected, and whether the policy has been applied to that.
    rejection: Finding | None = None
    decided: bool = False
    #: How often its passes have been run again since the latest of them first ran.
    redos: int = 0

    @property
    def optimizer(self) -> Optimizer | None:
        """The one that was last asked to step."""
        return self.requested[-1]() if self.requested else None

    @property
    def passes(self) -> list[MicroBatch]:
        """The micro-batches whose gradients count towards the current update."""
        return [each for each in self.micro_batches if each.gradients is not None]

    def before_drops(self) -> "StepState":
        """Return the step as it first ran."""
        return replace(self, micro_batches=[(each.drop and each.drop.original) or each for each in self.micro_batches])

    def enter(self, phase: Phase) -> None:
        if phase not in _NEXT_PHASES[self.phase]:
            message = f"Step {self.number} went from {self.phase.name} to {phase.name}."
            if RAISES_ON_ILLEGAL_TRANSITION:
                raise AssertionError(message)
            logging.getLogger("surefoot").debug(message)
        self.phase = phase
