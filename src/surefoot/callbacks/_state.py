"""What callbacks see of a run, and may change."""

import copy
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

import torch

if TYPE_CHECKING:
    from surefoot._guard import Guard

Phase = Literal["train", "validation", "test"]


@dataclass(kw_only=True, slots=True, eq=False, repr=False)
class State(MutableMapping[Any, Any]):
    """The state of a `Trainer`, passed to every hook.

    It can also be indexed: by an attribute's name, by torchbearer's keys, and by any key of your own.
    """

    trainer: Any
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    criterion: Callable[..., torch.Tensor]
    scheduler: Any
    scaler: torch.amp.GradScaler | None
    device: torch.device
    #: `loss_fn(model, batch)` computes a batch's loss as the current phase does, with the callbacks that
    #: change a step, such as `add_to_loss`. It leaves `x`, `y_true`, `y_pred` and `loss` as they are.
    loss_fn: Callable[[torch.nn.Module, Any], torch.Tensor] = field(init=False)
    #: The guard, while a guarded `fit` is running.
    guard: "Guard | None" = None

    phase: Phase = "train"
    epoch: int = 0
    max_epochs: int = 0
    #: The optimizer step that this batch belongs to, over all epochs. Skipped steps count.
    step: int = 0
    batch_index: int = 0
    #: The number of batches in the current phase, in training and in validation; None if not known.
    steps: int | None = None
    train_steps: int | None = None
    validation_steps: int | None = None

    #: The phase's latest batch, on the device, before any callback replaced `x` or `y_true`.
    last_batch: Any = None
    x: Any = None
    y_true: Any = None
    y_pred: Any = None
    loss: Any = None

    metrics: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    #: Set it to end the run after the current step.
    stop_training: bool = False
    #: Whether the current step's update is withheld. Set it, up to `on_backward`, to withhold it yourself.
    skipped: bool = False
    #: Whether a batch is being computed again, for a diagnosis or by `loss_fn`.
    replaying: bool = False
    #: In `on_end`, the exception that ended the run, if one did.
    exception: BaseException | None = None
    #: What callbacks stored under keys of their own.
    extras: dict[Any, Any] = field(default_factory=dict)

    @property
    def batch(self) -> Any:
        """The pair of `x` and `y_true`. Assigning a batch, in any form that a loader may yield, sets both."""
        return self.x, self.y_true

    @batch.setter
    def batch(self, batch: Any) -> None:
        if not isinstance(batch, (list, tuple)):
            self.x, self.y_true = batch, None
        elif len(batch) == 1:
            self.x, self.y_true = batch[0], None
        elif len(batch) == 2:
            self.x, self.y_true = batch
        else:
            self.x, self.y_true = tuple(batch[:-1]), batch[-1]

    @property
    def dtype(self) -> torch.dtype:
        """The type of the model's parameters."""
        return next((p.dtype for p in self.model.parameters()), torch.get_default_dtype())

    def copy(self) -> "State":
        """Return a shallow copy: setting a key of it leaves this state as it is."""
        state = copy.copy(self)
        state.extras = dict(self.extras)
        return state

    def __getitem__(self, key: Any) -> Any:
        if name := _attribute(key):
            return getattr(self, name)
        if key == "data":
            # torchbearer's code compares this with `is`, so the answer comes from the key's own module.
            name = f"{self.phase}_data"
            return getattr(inspect.getmodule(type(key)), name.upper(), name)
        return self.extras[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if name := _attribute(key):
            setattr(self, name, value)
        else:
            self.extras[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.extras[key]

    def __iter__(self) -> Iterator[Any]:
        return iter([*_ATTRIBUTES, "data", *self.extras])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"State({place(self)})"


_ATTRIBUTES = {name: name for name in ("batch", "dtype", *(f.name for f in fields(State)))}
_ATTRIBUTES |= {"t": "batch_index", "self": "trainer"}
# torchbearer's keys hash and compare as strings. These are its own, which no callback's key can equal.
_TORCHBEARER_KEYS = {"self", "model", "optimizer", "criterion", "device", "dtype", "metrics", "history"}
_TORCHBEARER_KEYS |= {"stop_training", "epoch", "max_epochs", "t", "steps", "train_steps", "validation_steps"}
_TORCHBEARER_KEYS |= {"x", "y_true", "y_pred", "loss"}


def _attribute(key: Any) -> str | None:
    """Return the attribute that a key stands for. A callback's `state_key("scheduler")` stands for none."""
    return _ATTRIBUTES.get(key) if isinstance(key, str) or key in _TORCHBEARER_KEYS else None


def place(state: State) -> str:
    """Name the current batch, for a message."""
    phase = "training" if state.phase == "train" else state.phase
    return f"{phase} batch {state.batch_index} of epoch {state.epoch}"
