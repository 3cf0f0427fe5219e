"""The state of other callbacks that a rollback restores."""

from typing import Any

from transformers import EarlyStoppingCallback, Trainer


class _Patience:
    def __init__(self, callback: EarlyStoppingCallback) -> None:
        self._callback = callback

    def state_dict(self) -> dict[str, int]:
        return {"count": self._callback.early_stopping_patience_counter}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._callback.early_stopping_patience_counter = state["count"]


def callback_states(trainer: Trainer) -> list[Any]:
    callbacks = trainer.callback_handler.callbacks
    return [_Patience(callback) for callback in callbacks if isinstance(callback, EarlyStoppingCallback)]
