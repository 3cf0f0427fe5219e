"""The kinds of parallelism that a model uses, and what the guard needs of them."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from surefoot._compat.comm_hooks import CommHooks
from surefoot._compat.data_parallel import FSDP2, DDPState, pipeline_stage_modules
from surefoot._compat.deepspeed import ZeRO, is_engine, unsupported_part
from surefoot._compat.fsdp1 import FSDP1
from surefoot._compat.sharding import Sharding, TensorParallel, is_sharded
from surefoot._distributed.ranks import Ranks

SUPPORTED = "one device, DDP, FSDP1, FSDP2, tensor parallelism and DeepSpeed's ZeRO 1, 2 and 3"

# These compile all that has been queued whenever a value is read.
_LAZY_DEVICES = frozenset({"xla", "lazy"})
# By the module that a class comes from, so that none of these has to be imported.
_UNSUPPORTED = {
    "megatron": "Megatron",
    "accelerate.utils.megatron_lm": "Megatron",
    "colossalai": "Colossal-AI",
    "fairscale": "FairScale",
    "torch_xla": "XLA",
    "torch.distributed.pipelining": "pipeline parallelism",
    "torch.distributed.optim": "an optimizer from torch.distributed.optim, such as ZeroRedundancyOptimizer",
}


def unsupported_set_up(parts: Iterable[object]) -> str | None:
    """Name the set-up that one of these modules, optimizers or parameters belongs to, if it is unsupported."""
    parts = list(parts)
    if lazy := _LAZY_DEVICES.intersection(part.device.type for part in parts if isinstance(part, Tensor)):
        return f"XLA or other lazy tensors (its parameters are on the device {min(lazy)!r})"
    if name := next(filter(None, map(unsupported_part, filter(is_engine, parts))), None):
        return name
    for kind in {base for part in parts for base in type(part).__mro__}:
        for package, name in _UNSUPPORTED.items():
            if f"{kind.__module__}.".startswith(f"{package}."):
                return name
    return None if set(map(id, parts)).isdisjoint(map(id, pipeline_stage_modules())) else "pipeline parallelism"


class DataParallel:
    """The DDP wrappers in a model and how it is sharded. It may have neither."""

    def __init__(self, model: nn.Module) -> None:
        self._wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        self._states = [*map(DDPState, self._wrappers)]
        self._comm_hooks = [*map(CommHooks, self._wrappers)]
        self.sharding = _sharding_of(model)

    @property
    def process_group(self) -> Any:
        """DDP's process group, or None for the default one."""
        return self._wrappers[0].process_group if self._wrappers else None

    @property
    def has_ddp(self) -> bool:
        return bool(self._wrappers)

    @property
    def sharded(self) -> bool:
        """Whether a forward pass has collectives, so that every rank must run it equally far and equally often."""
        return self.sharding.gathers

    @property
    def is_used(self) -> bool:
        return bool(self._wrappers) or self.sharding.hides_gradients or self.sharded

    @property
    def joined(self) -> bool:
        """Whether DDP's `Join` is in force, under which a rank that has finished would miss the guard's collective."""
        return any(state.joined for state in self._states)

    def drop_unreduced_gradients(self) -> None:
        """Clear what `zero_grad` cannot reach."""
        self.sharding.drop_gradients()
        for hooks in self._comm_hooks:
            hooks.reset()

    def sync_settings(self) -> tuple[list[bool], object]:
        """Return whether the backward pass that comes next averages its gradients."""
        return [state.syncs for state in self._states], self.sharding.sync_settings()

    def can_repeat_passes(self) -> bool:
        return not self.sharding.is_flat and not any(wrapper.static_graph for wrapper in self._wrappers)

    def expect_backward(self, root: Tensor, settings: tuple[list[bool], object]) -> None:
        """Have a pass from `root`, whose forward pass went past DDP, communicate as `sync_settings` said."""
        self.sharding.set_sync_settings(settings[1])
        for state, syncs in zip(self._states, settings[0], strict=True):
            if syncs:
                state.expect_backward(root)

    def forget_first_step(self) -> None:
        """Undo DDP's plan to rearrange its buckets after a first step, since their order affects rounding."""
        for state in self._states:
            state.forget_first_step()

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """Keep DDP from communicating in a forward pass, and from expecting a backward pass."""
        with ExitStack() as undo:
            for state in self._states:
                undo.callback(state.bypass())
            yield

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Have a replay show each rank's own values, and leave no gradient behind."""
        with self.bypassed(), self.sharding.isolated():
            yield


class ParallelModel:
    """A model, how it is spread over the ranks, and those ranks."""

    def __init__(self, model: nn.Module, given_model: Any, parallel: DataParallel, ranks: Ranks) -> None:
        self.model, self.parallel, self.ranks = model, parallel, ranks
        #: The model as it was passed, which is what a loss function expects.
        self.given_model = given_model

    def trained(self, leaves: list[Tensor]) -> list[Tensor]:
        """Return those of a graph's leaves that an update would change."""
        return leaves


def _sharding_of(model: nn.Module) -> Sharding:
    if is_engine(model):
        return ZeRO(model)
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for name, kind in (("FSDPModule", FSDP2), ("FullyShardedDataParallel", FSDP1)):
        if modules := [module for module in model.modules() if isinstance(module, getattr(fsdp, name, ()))]:
            return kind(modules)
    return TensorParallel() if any(is_sharded(p) for _, p in nn.Module.named_parameters(model)) else Sharding()
