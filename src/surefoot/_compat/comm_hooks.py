"""Clears what DDP's communication hooks carry from one step to the next."""

import sys
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from surefoot._compat.probing import Feature

_POWER_SGD = "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook"
_MAX_DEPTH = 3


class CommHooks:
    """The communication hooks of one DDP model, whenever they are registered."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper
        self._visible = Feature(
            lambda: [state for _, state in wrapper._comm_hooks],
            without="A NaN in the state of a DDP communication hook, such as PowerSGD, will not be cleared.",
        )

    def reset(self) -> None:
        """Take a dropped step out of the hooks' state, which would pass its NaN to every later step. On all ranks."""
        hooks: list[tuple[Any, Any]] = self._wrapper._comm_hooks if self._visible else []
        for _, state in hooks:
            if isinstance(state, getattr(sys.modules.get(_POWER_SGD), "PowerSGDState", ())):
                for name in ("error_dict", "p_memory_dict", "q_memory_dict"):
                    getattr(state, name).clear()  # PowerSGD starts these afresh, and could not go on from zeros
            else:
                _zero_nonfinite(state, _MAX_DEPTH)


def _zero_nonfinite(state: Any, depth: int) -> None:
    """What a hook keeps is usually the error of its compression, for which zero is the starting value."""
    if isinstance(state, Tensor):
        if state.is_floating_point() and not state.requires_grad and not state.is_sparse and not state.isfinite().all():
            state.zero_()
    elif depth and not hasattr(state, "named_parameters") and not hasattr(state, "param_groups"):
        parts = state if isinstance(state, (dict, list, tuple)) else getattr(state, "__dict__", {})
        for part in parts.values() if isinstance(parts, dict) else parts:
            _zero_nonfinite(part, depth - 1)
