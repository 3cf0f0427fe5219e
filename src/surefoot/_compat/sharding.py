"""What the guard needs of a library that splits a model's state over ranks."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor

from surefoot._compat.subclasses import local

Tap = Callable[[list[Tensor]], None]


class Sharding:
    """The base class stands for a run in which every rank holds everything."""

    #: Whether a forward pass gathers parameters or results, so that all ranks must run it together.
    gathers = False
    #: Whether `.grad` never holds this rank's own gradient after a backward pass, so that it has to be tapped.
    hides_gradients = False
    #: Whether the optimizer updates flat pieces that have none of the parameters' shapes.
    is_flat = False

    def tapped(self, tap: Tap) -> AbstractContextManager[object]:
        """Show `tap` this rank's own gradients, a few at a time, while a backward pass runs."""
        return nullcontext()

    def unreduced(self) -> list[Tensor]:
        """Return the gradients of a finished pass that `tapped` has not shown."""
        return []

    def drop_gradients(self) -> None:
        """Clear what setting `.grad` to None cannot reach."""

    def sync_settings(self) -> object:
        """Return whether a backward pass now reduces its gradients, for `set_sync_settings`."""
        return None

    def set_sync_settings(self, settings: Any) -> None:
        """Have backward passes reduce their gradients as they did at another time."""

    def reshard(self) -> None:
        """Free gathered parameters, which would otherwise hide a change to their shards."""

    def copy_weights_to_model(self) -> None:
        """Pass a change of the optimizer's own weights on to the model. All ranks call it together."""

    def isolated(self) -> AbstractContextManager[object]:
        """Keep a replay out of the library's gradients and state, also if it ends halfway."""
        return nullcontext()


class TensorParallel(Sharding):
    """The parameters are DTensors, and their gradients are in `.grad`."""

    gathers = True


class FlatSharding(Sharding):
    """Its taps show each backward pass by itself, and not the sum of a step's passes so far."""

    hides_gradients = is_flat = True

    def leaves(self) -> Iterable[Tensor]:
        """Return the tensors to which a backward pass gives gradients."""
        raise NotImplementedError

    def tapped(self, tap: Tap) -> AbstractContextManager[object]:
        hooks = ExitStack()
        for leaf in self.leaves():
            if leaf.requires_grad:
                hooks.enter_context(leaf.register_hook(lambda gradient: tap([gradient])))
        return hooks


def shard_count(tensor: Tensor) -> int:
    """Return into how many parts a DTensor is split."""
    placements = enumerate(getattr(tensor, "placements", ()))
    return math.prod(tensor.device_mesh.size(dim) for dim, each in placements if not each.is_replicate())  # type: ignore[attr-defined]


def is_sharded(parameter: Tensor) -> bool:
    """Return whether this rank holds only a part of a parameter, as under FSDP1, FSDP2 and ZeRO 3."""
    return local(parameter) is not parameter or any(
        hasattr(parameter, mark) for mark in ("ds_tensor", "_fsdp_flattened", "_is_flat_param")
    )
