"""Keeps bad samples out of the metrics that Keras adds up over an epoch."""

from typing import Any

import torch
from torch import Tensor

from surefoot._tensors.scan import all_tensors_finite


class MetricValues:
    """The values of a model's metric variables at one time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._values = {id(variable): variable.value.detach().clone() for variable in model.metrics_variables}

    def are_empty(self) -> bool:
        return not any(map(Tensor.any, self._values.values()))

    def restore(self) -> None:
        """A variable that has been made since then starts at zero."""
        for variable in self._model.metrics_variables:
            saved = self._values.get(id(variable))
            variable.assign(torch.zeros_like(variable.value) if saved is None else saved)


def mended(logs: Any, *sources: Any) -> Any:
    """Return a step's logs with each entry taken from the first source that has a finite value for it."""
    if not isinstance(logs, dict):
        return logs
    tables = [source for source in sources if isinstance(source, dict)]
    return {
        name: next((table[name] for table in tables if name in table and _is_finite(table[name])), value)
        for name, value in logs.items()
    }


def _is_finite(value: Any) -> bool:
    return all_tensors_finite([torch.as_tensor(value)]) if isinstance(value, (Tensor, float)) else True
