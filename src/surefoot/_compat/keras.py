"""The private API of Keras 3. Nothing here imports it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def layers_of(model: Any) -> list[Any]:
    """Return the model and all layers inside it, outermost first."""
    return model._flatten_layers()


def state_variables(layer: Any) -> list[Any]:
    """Return the layer's own variables that were made as not trainable, such as BatchNorm's statistics.

    A stateful RNN does not count its states among its variables.
    """
    carried = layer.states if getattr(layer, "stateful", False) and hasattr(layer, "states") else []
    return [*layer._non_trainable_variables, *sys.modules["keras"].tree.flatten(carried or [])]


def own_variables(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *state_variables(layer)]


def seed_states(layer: Any) -> list[Any]:
    return [generator.state for generator in layer._seed_generators]


def global_seed_state() -> Any:
    """Return None until the first draw without a seed, since making that generator draws from Python's."""
    generator = sys.modules["keras.src.backend.common.global_state"].get_global_attribute("global_seed_generator")
    return generator and generator.state


def has_own_train_step(model: Any) -> bool:
    return not getattr(model.train_step, "__module__", "").startswith("keras.src.backend.")


def variables_of(optimizer: Any) -> list[Any]:
    """Return those that it was built for."""
    return optimizer._trainable_variables


@contextmanager
def learning_rate_fixed(optimizer: Any, rate: Any) -> Iterator[None]:
    """The public setter would overwrite the rate's variable, and refuses where there is a schedule."""
    table = vars(optimizer)
    earlier, table["_learning_rate"] = table["_learning_rate"], lambda: rate
    try:
        yield
    finally:
        table["_learning_rate"] = earlier
