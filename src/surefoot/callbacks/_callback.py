"""The base class of callbacks, which lists the hooks in the order that they fire."""

from typing import Any

from surefoot.callbacks._state import State


class Callback:
    """Override the hooks that you need. Any object with some of these methods serves as well."""

    def on_init(self, state: State) -> None:
        """The trainer has been constructed."""

    def on_start(self, state: State) -> None:
        """`fit`, `evaluate` or `test` begins."""

    def on_start_epoch(self, state: State) -> None:
        """An epoch begins."""

    def on_start_training(self, state: State) -> None:
        """The model is in training mode, and no batch is loaded yet."""

    def on_sample(self, state: State) -> None:
        """`x` and `y_true` are on the device, and may be replaced."""

    def on_forward(self, state: State) -> None:
        """`y_pred` is computed, and may be replaced."""

    def on_criterion(self, state: State) -> None:
        """`loss` is computed, and may be replaced."""

    def on_backward(self, state: State) -> None:
        """The gradients are computed, and not yet clipped or applied."""

    def on_step_training(self, state: State) -> None:
        """The update is made or skipped, and `metrics` holds this batch's values."""

    def on_end_training(self, state: State) -> None:
        """`metrics` holds the means over the epoch's training batches."""

    def on_start_validation(self, state: State) -> None:
        """The model is in evaluation mode and gradients are off, for validation or test data."""

    def on_sample_validation(self, state: State) -> None:
        """`x` and `y_true` are on the device, and may be replaced."""

    def on_forward_validation(self, state: State) -> None:
        """`y_pred` is computed, and may be replaced."""

    def on_criterion_validation(self, state: State) -> None:
        """`loss` is computed, and may be replaced."""

    def on_step_validation(self, state: State) -> None:
        """`metrics` holds this batch's values."""

    def on_end_validation(self, state: State) -> None:
        """`metrics` holds the means over the validation or test batches."""

    def on_end_epoch(self, state: State) -> None:
        """`metrics` holds the whole epoch's values, and what you add to it goes into the history."""

    def on_checkpoint(self, state: State) -> None:
        """Every callback is done with the epoch, so this is the time to save."""

    def on_end(self, state: State) -> None:
        """The run is over, also after an exception, which is then in `exception`."""

    def state_dict(self) -> dict[str, Any]:
        """Return what the trainer's checkpoint should hold for this callback."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))
