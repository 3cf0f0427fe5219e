"""A Keras optimizer and its loss scale, as the guard sees them."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from keras import ops
from keras.optimizers import LossScaleOptimizer
from torch import Tensor

from surefoot._compat.keras import learning_rate_fixed
from surefoot._state.optimizer import gradients_of, parameters_of
from surefoot.integrations._faces import OptimizerFace


class _Uncopied:
    """The guard tries updates on copies of an optimizer. A copy of one of Keras's would not have copied weights."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError("a Keras optimizer cannot be copied with its weights")


class KerasOptimizer(OptimizerFace):
    """A `LossScaleOptimizer` looks like a fused optimizer under a `GradScaler`: it unscales and skips by itself."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        self._optimizer = _Uncopied(optimizer)
        self.param_groups[0]["eps"] = getattr(self.optimizer_in_use, "epsilon", None)
        self._variables: list[Any] = []
        self._apply: Callable[[], object] | None = None
        self._rate: Any = None
        self.loss_scale = LossScale(optimizer) if isinstance(optimizer, LossScaleOptimizer) else None

    @property
    def optimizer_in_use(self) -> Any:
        """The one that makes the update."""
        return without_loss_scale(self._optimizer.value)

    @property
    def grad_scale(self) -> float | None:
        return self.loss_scale.get_scale() if self.loss_scale else None

    @property
    def found_inf(self) -> Tensor | bool:
        """It is computed when asked for, since a step may be run again without its bad samples."""
        gradients = gradients_of(parameters_of(self)) if self.loss_scale else []
        return bool(gradients) and (~torch.stack([each.isfinite().all() for each in gradients]).all()).float()

    def take(self, variables: list[Any]) -> bool:
        """Make these the variables that it trains, and return whether it had others."""
        values = [variable.value for variable in variables]
        is_new = list(map(id, values)) != list(map(id, parameters_of(self)))
        self.param_groups[0]["params"], self._variables = values, variables
        if is_new or not self.state:
            self._find_state()
        return is_new

    def _find_state(self) -> None:
        """A variable of the optimizer is named for its weight. The others, such as the count, go with the first."""
        self.state.clear()
        optimizer = self.optimizer_in_use
        if not (optimizer.built and self._variables):
            return
        owners = {variable.path.replace("/", "_"): variable.value for variable in self._variables}
        for index, variable in enumerate(optimizer.variables):
            parts = variable.name.split("_")
            splits = (("_".join(parts[:at]), "_".join(parts[at:])) for at in range(len(parts) - 1, 0, -1))
            path, key = next((pair for pair in splits if pair[0] in owners), ("", variable.name))
            state = self.state[owners.get(path, self._variables[0].value)]
            state[f"{key}_{index}" if key in state else key] = variable.value.detach()

    def clip_by_value(self) -> None:
        """Do first what the update will do, since that makes an infinite gradient harmless."""
        optimizer = self.optimizer_in_use
        is_plain = not (self.loss_scale or optimizer.loss_scale_factor or optimizer.gradient_accumulation_steps)
        for gradient in gradients_of(parameters_of(self)) if is_plain and (optimizer.clipvalue or 0) > 0 else ():
            gradient.clamp_(-optimizer.clipvalue, optimizer.clipvalue)

    def run(self, apply: Callable[[list[Tensor | None]], object]) -> None:
        """Have the guard check the parameters' gradients, and give them to `apply` if it allows the update."""
        rate = ops.convert_to_tensor(self.optimizer_in_use.learning_rate).detach()
        self.param_groups[0]["lr"] = self._rate = rate.item() if rate.is_cpu else rate.clone()
        self._apply = lambda: apply([parameter.grad for parameter in parameters_of(self)])
        try:
            self.step()
        finally:
            self._apply = None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        assert self._apply
        rate = self.param_groups[0]["lr"]  # the guard lowers it after a rollback
        with nullcontext() if rate is self._rate else learning_rate_fixed(self.optimizer_in_use, rate):
            self._apply()


class LossScale:
    """The scale of a `LossScaleOptimizer`, with the methods of a `GradScaler` that the guard calls."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def get_scale(self) -> float:
        return self.state_dict().get("dynamic_scale", self._optimizer.initial_scale)

    def state_dict(self) -> dict[str, Any]:
        names = ("dynamic_scale", "step_counter") if self._optimizer.built else ()
        return {name: getattr(self._optimizer, name).value.item() for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            getattr(self._optimizer, name).assign(value)


def without_loss_scale(optimizer: Any) -> Any:
    return optimizer.inner_optimizer if isinstance(optimizer, LossScaleOptimizer) else optimizer
