"""The two collectives that keep ranks in agreement. In a single process they cost nothing."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from surefoot._tensors.scan import Total, read, stack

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
        if self.size > 1:
            self.members = dist.get_process_group_ranks(group or dist.group.WORLD)
            if device.type == "cpu":  # parameters may be offloaded from a group that only has NCCL
                device = torch.device(dist.distributed_c10d._get_object_coll_device(group))
        self._device = device

    @property
    def leads(self) -> bool:
        """Whether this rank does what only one should."""
        return self.rank == self.members[0]

    def mean(self, totals: Sequence[Total]) -> list[float]:
        """Return the mean of each total over the ranks, with one collective and one sync.

        A sum carries NaN and infinity to every rank, where a maximum can lose a NaN.
        """
        if self.size == 1:
            return read(totals)
        stacked = stack(totals, self._device)
        dist.all_reduce(stacked, group=self.group)
        return [total / self.size for total in stacked.tolist()]

    def gather(self, value: T) -> dict[int, T]:
        """Return every rank's value, by rank. Slow, so kept for steps where something is wrong."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return dict(zip(self.members, values, strict=True))
