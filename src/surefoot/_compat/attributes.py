"""Small facts about tensors, optimizers, scalers and groups that torch keeps in private attributes."""

import itertools
import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from surefoot._compat.hooks import package_of
from surefoot._compat.probing import Feature

VERSIONS = Feature(
    lambda: torch.empty(0, device="cpu").is_inference() or torch.empty(0, device="cpu")._version,
    without="Every tensor is taken to have changed at every step, which is slower.",
)
_never_equal = itertools.count()
_version = attrgetter("_version")


def tensor_versions(tensors: Sequence[Tensor]) -> list[int]:
    """Return how often each tensor has been written in place. Writes through `.data` are not counted."""
    if not VERSIONS.is_on:
        return [next(_never_equal) for _ in tensors]
    try:
        return [*map(_version, tensors)]
    except RuntimeError:  # asking each tensor first would double the cost of every step's calls
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def step_hook_count(optimizer: Optimizer) -> int:
    """Return how many hooks run around the optimizer's step, or -1 if that is not known."""
    try:
        return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    except AttributeError:
        return -1


def run_last(hook: RemovableHandle) -> bool:
    """Move an optimizer's pre-hook behind later ones. Return whether only surefoot's hooks run before a step."""
    if (hooks := hook.hooks_dict_ref()) and len(hooks) > 1 and hook.id in hooks:
        hooks.move_to_end(hook.id)
    shared = getattr(sys.modules[Optimizer.__module__], "_global_optimizer_pre_hooks", {None: None})
    return len(hooks or ()) == 1 and (not shared or {"surefoot"}.issuperset(map(package_of, shared.values())))


def sequence_number(group: Any, device: torch.device) -> int | None:
    """Return how many collectives a process group has started on this rank, if its backend counts them."""
    try:
        return int(group._get_backend(device)._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def timeout_of(group: Any, device: torch.device) -> float:
    """Return a process group's timeout in seconds, or NCCL's default if its backend does not tell."""
    try:
        return float(group._get_backend(device).options._timeout.total_seconds())
    except (AttributeError, RuntimeError, ValueError):
        return 600.0


def loss_scale(scaler: Any) -> Tensor | float:
    """Return a GradScaler's scale, without the sync of `get_scale` if that can be avoided."""
    scale = getattr(scaler, "_scale", None)
    return scale if isinstance(scale, Tensor) else scaler.get_scale()
