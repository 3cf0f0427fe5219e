"""The state of other callbacks that a rollback restores.

`WeightAveraging` is not here, since its `AveragedModel` is found as any other is.
"""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging


class _SWAState:
    def __init__(self, callback: StochasticWeightAveraging) -> None:
        self._callback = callback

    def state_dict(self) -> dict[str, Any]:
        return self._callback.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._callback.load_state_dict(state)
        if self._callback.n_averaged is not None:  # the callback reads a loaded count only when averaging begins
            self._callback.n_averaged.fill_(state["n_averaged"])


def callback_states(trainer: Trainer) -> list[Any]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    averages = [_SWAState(callback) for callback in callbacks if isinstance(callback, StochasticWeightAveraging)]
    return [*averages, *(callback for callback in callbacks if isinstance(callback, EarlyStopping))]
