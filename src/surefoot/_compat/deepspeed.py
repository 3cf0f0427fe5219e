"""The private parts of a DeepSpeed engine with ZeRO stage 1, 2 or 3."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot._compat.heap import instances_of
from surefoot._compat.sharding import FlatSharding, Tap
from surefoot._patching import ignore, wrap
from surefoot._versions import check_version

_STAGE_1_OR_2, _STAGE_3 = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"
_SHARED_API = attrgetter("_update_scale", "scale_if_loss", "overflow", "loss_scaler.cur_scale", "optimizer")
_API = {
    _STAGE_1_OR_2: attrgetter("bit16_groups", "single_partition_of_fp32_groups", "update_lp_params"),
    _STAGE_3: attrgetter(
        "fp16_groups",
        "fp32_partitioned_groups_flat",
        "sub_group_to_group_id",
        "_partition_all_parameters",
        "_reassign_or_swap_out_partitioned_parameters",
        "invalidate_secondary_tensor",
    ),
}
#: What the engine's gradient hooks call.
_REDUCING = (
    "reduce_ready_partitions_and_remove_grads",
    "reenter_backward_if_needed",
    "update_hook_state_and_maybe_run_epilogue",
)


def is_engine(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ()))


def engine_of(model: object, optimizers: Iterable[object]) -> Any:
    """Return the engine that trains with one of these optimizers, or None. An optimizer does not know it."""
    if is_engine(model):
        return model
    if (module := sys.modules.get("deepspeed.runtime.engine")) is None:
        return None
    ids = set(map(id, optimizers))
    engines = instances_of(module.DeepSpeedEngine)
    return next((engine for engine in engines if id(vars(engine).get("basic_optimizer")) in ids), None)


def unsupported_part(engine: Any) -> str | None:
    """Name what this engine uses and the guard does not support."""
    zero = engine.optimizer
    if type(engine).__name__ != "DeepSpeedEngine":
        return f"DeepSpeed's {type(engine).__name__}"
    if not engine.zero_optimization():
        return "DeepSpeed without ZeRO"
    if type(zero).__name__ not in _API:
        return f"DeepSpeed's {type(zero).__name__}"
    if getattr(zero, "swap_optimizer", False) or getattr(zero, "params_in_nvme_and_cpu", False):
        return "DeepSpeed's offload to NVMe"
    if getattr(zero, "torch_autocast_gradscaler", None):
        return "DeepSpeed's torch_autocast in fp16"
    if getattr(zero, "backup_optimizer", None) and getattr(zero, "partial_offload", 1.0) < 1.0:
        return "DeepSpeed's partial offload of the optimizer"
    return None


class LossScale:
    """DeepSpeed's fp16 loss scale, with the methods of a `GradScaler` that the guard calls."""

    def __init__(self, zero: Any) -> None:
        self._zero = zero  # loading a checkpoint replaces its scaler

    def get_scale(self) -> float:
        return self._zero.loss_scaler.cur_scale

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self._zero.loss_scaler).items() if isinstance(value, (int, float))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._zero.loss_scaler).update(state)


class ZeRO(FlatSharding):
    """The optimizer updates this rank's part of a flat master copy, from which the model's weights are written."""

    def __init__(self, engine: Any) -> None:
        self.engine, self._zero = engine, engine.optimizer
        self.gathers = type(self._zero).__name__ == _STAGE_3
        #: Whether the engine holds gradients, and whether some are of a step that the guard has rejected.
        self._has_gradients = self._has_rejected_gradients = False

    def check(self) -> None:
        """Without this API no update could be withheld, so there is nothing to fall back on."""
        check_version("deepspeed", sys.modules["deepspeed"].__version__)
        try:
            _ = _SHARED_API(self._zero), _API[type(self._zero).__name__](self._zero), attrgetter(*_REDUCING)(self._zero)
        except AttributeError as error:
            raise ValueError(f"surefoot cannot guard this version of DeepSpeed: {error}") from error

    @property
    def optimizer(self) -> Optimizer:
        return self._zero.optimizer

    @property
    def scaler(self) -> LossScale | None:
        return LossScale(self._zero) if self.engine.fp16_enabled() else None

    def master_weights(self) -> list[list[Tensor]]:
        """Return them by parameter group. Stage 3 lends them to the groups only for the length of an update."""
        zero = self._zero
        if not self.gathers:
            return [[part] for part in zero.single_partition_of_fp32_groups]
        parts = list(enumerate(zero.fp32_partitioned_groups_flat))
        groups = range(len(self.optimizer.param_groups))
        return [[part for index, part in parts if zero.sub_group_to_group_id[index] == group] for group in groups]

    def leaves(self) -> list[Tensor]:
        return [p for group in (self._zero.fp16_groups if self.gathers else self._zero.bit16_groups) for p in group]

    def split_parameters(self, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return by name this rank's part of the weights that the master copy overwrites, and of the others."""
        trained = set(map(id, self.leaves()))
        split: tuple[dict[str, Tensor], dict[str, Tensor]] = {}, {}
        for name, parameter in model.named_parameters():
            split[id(parameter) not in trained][name] = getattr(parameter, "ds_tensor", parameter)
        return split

    def tapped(self, tap: Tap) -> AbstractContextManager[object]:
        def note(gradients: list[Tensor]) -> None:
            self._has_gradients = True
            tap(gradients)

        return super().tapped(note)

    def drop_gradients(self) -> None:
        """The engine can only drop them in its own step, so its next update is withheld."""
        self._has_rejected_gradients = self._has_gradients

    def copy_weights_to_model(self) -> None:
        zero = self._zero
        if self.gathers:
            zero._partition_all_parameters()
            for index in range(len(zero.fp16_groups)):
                zero._reassign_or_swap_out_partitioned_parameters(index)
            zero.invalidate_secondary_tensor()
        else:
            zero.update_lp_params()

    def around_update(self, around: Callable[..., Any], check: Callable[[bool], bool]) -> Callable[[], None]:
        """Send each update through `around(step, *args)`, and return what undoes that.

        Inside it, once the engine knows whether it will drop the update itself, `check(dropped)` may withhold it. The
        engine then clears up as after an overflow, and holds its scheduler, but keeps its loss scale.
        """
        zero, undo = self._zero, ExitStack()

        def update_scale(update: Callable[[bool], None], overflow: bool) -> None:
            is_dropped = overflow or self._has_rejected_gradients
            is_allowed = check(is_dropped)
            zero.overflow = is_dropped or not is_allowed
            self._has_gradients = self._has_rejected_gradients = False
            if is_allowed:
                update(overflow)

        undo.callback(wrap(zero, "_update_scale", update_scale))
        undo.callback(wrap(zero, "step", around))
        return undo.close

    def around_loss_scaling(self, around: Callable[..., Tensor]) -> Callable[[], None]:
        return wrap(self._zero, "scale_if_loss", around) if self.scaler else ignore

    @contextmanager
    def isolated(self) -> Iterator[None]:
        from deepspeed.runtime.torch_autocast import autocast_if_enabled

        def forward(_: object, *args: Any, **kwargs: Any) -> Any:  # the engine's own starts to count a backward pass
            with autocast_if_enabled(self.engine):
                return self.engine.module(*args, **kwargs)

        with ExitStack() as undo:
            undo.callback(wrap(self.engine, "forward", forward))
            for name in _REDUCING:
                undo.callback(wrap(self._zero, name, ignore))
            if self.gathers:  # a replay restores each parameter's data, so it must begin and end with none gathered
                self._zero._partition_all_parameters()
                undo.callback(self._zero._partition_all_parameters)
                undo.enter_context(_finite_gradients_freed(self.leaves()))
            yield


@contextmanager
def _finite_gradients_freed(parameters: list[Tensor]) -> Iterator[None]:
    """Keep a backward pass from holding the whole gradient of a model that does not fit on one device."""
    done: list[Tensor] = []

    def free_earlier(parameter: Tensor) -> None:
        while done:
            earlier = done.pop()
            if earlier.grad is not None and earlier.grad.isfinite().all():
                earlier.grad = None
        done.append(parameter)

    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_hook(lambda _, p=parameter: free_earlier(p)))
        yield
