"""What the guard notes while a step runs. Nothing here is read from a device until the step is judged."""

import math
from dataclasses import dataclass, field

from torch.optim import Optimizer

from surefoot._guard.kept_batch import KeptBatch
from surefoot._records import Diagnosis, Reading
from surefoot._tensors.scan import Total

# A window lets go of its oldest batches past this size, and a fault in one of those is not replayed.
_MAX_KEPT_BYTES = 512 * 2**20


@dataclass(slots=True)
class Item:
    """One iteration of the loop: a batch, or with accumulation a micro-batch."""

    batch: KeptBatch | None = None
    #: Observed losses and metrics, by name.
    values: list[tuple[str, Total]] = field(default_factory=list)
    #: Losses that a closure returned or a scaler scaled, which stand in where none is observed.
    implied_losses: list[Total] = field(default_factory=list)
    #: The squared norm of this rank's own gradients before clipping, in parts, if `EarlyScan` has read them.
    gradients: list[Total] = field(default_factory=list)
    #: Not finite if a buffer may have been spoilt by the end of this item.
    buffers: Total = 0.0

    def known_bad(self) -> bool:
        """Return whether a total that can be read for free is not finite."""
        totals = [*(value for _, value in self.values), *self.implied_losses, *self.gradients, self.buffers]
        return any(isinstance(total, float) and not math.isfinite(total) for total in totals)


@dataclass(kw_only=True)
class Fault:
    """A fault, as all ranks know it."""

    #: What the guard saw, until a replay tells more.
    diagnosis: Diagnosis
    item: int
    ranks: list[int]
    #: The optimizer that was about to step, or had.
    optimizer: Optimizer | None
    #: Whether a parameter or optimizer state is bad, with no copy to put back.
    damaged: bool
    #: Whether every rank still has the batch as it arrived.
    replayable: bool
    #: Whether an update of this step has landed, with no copy to put back.
    applied: bool = False


@dataclass(slots=True)
class Window:
    """The items that make up one step."""

    items: list[Item] = field(default_factory=list)
    #: Whether it was opened by the optimizer or `observe` alone, outside `watch` and `step`.
    loose: bool = False
    #: The optimizers that have been asked to step, and those of them whose update went ahead.
    reached: list[Optimizer] = field(default_factory=list)
    updated: list[Optimizer] = field(default_factory=list)
    #: Whether a loss or a backward pass has come since the last judgement.
    unjudged: bool = False
    reading: Reading | None = None
    fault: Fault | None = None
    #: Whether it takes no more items, and whether the policy has dealt with it.
    over: bool = False
    concluded: bool = False

    def note_evidence(self) -> Item:
        """Return the item that new evidence belongs to."""
        self.unjudged = True
        return self.items[-1]

    def gradients(self) -> list[Total]:
        """Return the latest squared gradient norm, which covers the earlier items too."""
        return next((item.gradients for item in reversed(self.items) if item.gradients), [])

    def shed_batches(self) -> None:
        kept = 0
        for item in reversed(self.items):
            if item.batch is not None:
                kept += item.batch.size()
                if kept > _MAX_KEPT_BYTES and not item.known_bad():
                    item.batch = None
