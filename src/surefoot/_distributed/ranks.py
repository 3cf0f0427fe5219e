"""The two collectives that keep ranks in agreement. In a single process they cost nothing."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from surefoot._compat.attributes import sequence_number, timeout_of
from surefoot._tensors.scan import DeferredScalar, read, stack, unstack

T = TypeVar("T")


class Ranks:
    """The processes that train one model together: those of `group`, or else all that there are."""

    def __init__(self, group: Any, device: torch.device) -> None:
        running = dist.is_available() and dist.is_initialized()
        self.group = group
        self.size: int = dist.get_world_size(group) if running else 1
        #: This process's rank in the whole job, which is the number that its logs carry.
        self.rank: int = dist.get_rank() if running else 0
        self.members: list[int] = [self.rank]
        self._device = device
        self._world = id(dist.group.WORLD) if running else None
        if self.size > 1:
            self.members = dist.get_process_group_ranks(group or dist.group.WORLD)
            self._device = collective_device(dist.get_backend_config(group), device)

    @property
    def leads(self) -> bool:
        """Whether this rank does what only one should."""
        return self.rank == self.members[0]

    @property
    def are_connected(self) -> bool:
        """False once the process group has been destroyed."""
        try:
            return id(dist.group.WORLD) == self._world and bool(dist.get_backend(self.group))
        except ValueError:
            return False

    @property
    def timeout(self) -> float:
        """The seconds for which a rank waits for the others."""
        return timeout_of(self.group or dist.group.WORLD, self._device) if self.size > 1 else math.inf

    def collectives_on(self, group: Any) -> int | None:
        """Return a number that grows with each collective on a group, or None if its backend has none."""
        return sequence_number(group, self._device)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Act as if there were no other rank."""
        before, self.size, self.members = (self.size, self.members), 1, [self.rank]
        try:
            yield
        finally:
            self.size, self.members = before

    def mean(self, slots: dict[str, DeferredScalar] | Sequence[DeferredScalar]) -> Any:
        """Return the mean of each slot over the ranks, with one collective and one sync. See `scan.read`.

        Every rank must pass the same names, and vectors of the same lengths. A sum carries NaN and infinity to
        every rank, where a maximum can lose a NaN.
        """
        if self.size == 1:
            return read(slots)
        if isinstance(slots, dict):
            names = sorted(slots)
            return dict(zip(names, self.mean([slots[name] for name in names]), strict=True))
        stacked = stack(slots, self._device)
        dist.all_reduce(stacked, group=self.group)
        return unstack([total / self.size for total in stacked.tolist()], slots)

    def gather(self, value: T) -> dict[int, T]:
        """Return every rank's value, by rank. Slow, so kept for steps where something is wrong."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            # NCCL sends objects from the current device, which is GPU 0 on every rank unless the script set it.
            select = getattr(torch.get_device_module(self._device), "device", None)
            with select(self._device) if select else nullcontext():
                dist.all_gather_object(values, value, group=self.group)
        return dict(zip(self.members, values, strict=True))


def collective_device(backends: str, device: torch.device) -> torch.device:
    """Return the model's device, unless a group with these backends ("cpu:gloo,cuda:nccl") cannot send from it."""
    kinds = [backend.partition(":")[0] for backend in backends.split(",")]
    if device.type in kinds:
        return device
    return torch.device("cpu" if "cpu" in kinds else kinds[0])  # the parameters are offloaded


def has_several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
