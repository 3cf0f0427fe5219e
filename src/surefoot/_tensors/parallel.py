"""What DDP and FSDP2 keep out of sight: gradients that are not in `.grad`, and when ranks communicate."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from surefoot._tensors.layouts import local

# By the module that a class comes from, so that none of these has to be imported.
_UNSUPPORTED = {
    "deepspeed": "DeepSpeed",
    "accelerate.utils.deepspeed": "DeepSpeed",
    "megatron": "Megatron",
    "accelerate.utils.megatron_lm": "Megatron",
    "colossalai": "Colossal-AI",
    "fairscale": "FairScale",
    "torch_xla": "XLA",
    "torch.distributed.pipelining": "pipeline parallelism",
    "torch.distributed.fsdp.fully_sharded_data_parallel": "FSDP1 (FullyShardedDataParallel)",
    "torch.distributed.optim": "an optimizer from torch.distributed.optim, such as ZeroRedundancyOptimizer",
}


def unsupported_set_up(parts: Iterable[object]) -> str | None:
    """Name the kind of parallelism that one of these modules or optimizers belongs to, if it is unsupported."""
    parts = list(parts)
    for kind in {base for part in parts for base in type(part).__mro__}:
        for package, name in _UNSUPPORTED.items():
            if f"{kind.__module__}.".startswith(f"{package}."):
                return name
    # A module does not know that it is a pipeline stage; only the stage knows its module.
    if stages := sys.modules.get("torch.distributed.pipelining.stage"):
        ours = set(map(id, parts))
        for found in gc.get_objects():
            if issubclass(type(found), stages._PipelineStageBase) and id(getattr(found, "submod", 0)) in ours:
                return "pipeline parallelism"
    return None


class _TappedReduceScatter:
    def __init__(self, original: Any, tap: Callable[[Tensor], None]) -> None:
        self.original, self._tap = original, tap

    def allocate(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.original.allocate(*args, **kwargs)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._tap(input_tensor)
        return self.original(output_tensor, input_tensor, *args, **kwargs)


class DataParallel:
    """The DDP wrappers and FSDP2 parameter groups in a model, of which there may be none."""

    def __init__(self, model: nn.Module) -> None:
        self._wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        states = [module._get_fsdp_state() for module in model.modules() if hasattr(module, "_get_fsdp_state")]  # type: ignore[operator]
        groups = [group for state in states for group in _parameter_groups(state)]
        self._groups = list({id(group): group for group in groups}.values())

    @property
    def process_group(self) -> Any:
        """DDP's process group, or None for the default one."""
        return self._wrappers[0].process_group if self._wrappers else None

    @property
    def sharded(self) -> bool:
        return bool(self._groups)

    def tap_gradients(self, tap: Callable[[Tensor], None] | None) -> None:
        """Show `tap` this rank's own gradients, a flat tensor per group, before FSDP2 reduces them."""
        for group in self._groups:
            original = getattr(group._reduce_scatter_comm, "original", group._reduce_scatter_comm)
            group._reduce_scatter_comm = _TappedReduceScatter(original, tap) if tap else original

    def unreduced_gradients(self) -> list[Tensor]:
        """Return the gradients that FSDP2 has accumulated with its gradient sync off."""
        found = [
            gradient
            for parameter in self._sharded_parameters()
            for gradient in (
                parameter.unsharded_accumulated_grad,
                getattr(_unsharded(parameter), "grad", None),
            )
        ]
        return [local(gradient) for gradient in found if gradient is not None]

    def drop_unreduced_gradients(self) -> None:
        """Clear what `zero_grad` cannot reach."""
        for parameter in self._sharded_parameters():
            parameter.unsharded_accumulated_grad = None
            if (unsharded := _unsharded(parameter)) is not None:
                unsharded.grad = None
        for group in self._groups:
            group._partial_reduce_output = None

    def forget_first_step(self) -> None:
        """Undo DDP's plan to rearrange its buckets after a first step, since their order affects rounding."""
        for wrapper in self._wrappers:
            if not (wrapper._has_rebuilt_buckets or wrapper.static_graph or wrapper.find_unused_parameters):
                wrapper.reducer._reset_state()

    def reshard(self) -> None:
        """Free gathered parameters, which would otherwise hide a change to their shards."""
        for group in self._groups:
            group.reshard()

    def _sharded_parameters(self) -> list[Any]:
        return [parameter for group in self._groups for parameter in group.fsdp_params]

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Keep DDP from communicating, so that a replay shows each rank's own values and waits for no other."""
        before = [(w.require_backward_grad_sync, w.require_forward_param_sync) for w in self._wrappers]
        for wrapper in self._wrappers:
            wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = False
        try:
            yield
        finally:
            for wrapper, flags in zip(self._wrappers, before, strict=True):
                wrapper.require_backward_grad_sync, wrapper.require_forward_param_sync = flags


def _parameter_groups(state: Any) -> list[Any]:
    # Before torch 2.12 a module had at most one group.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _unsharded(parameter: Any) -> Tensor | None:
    return getattr(parameter, "_unsharded_param", None)
