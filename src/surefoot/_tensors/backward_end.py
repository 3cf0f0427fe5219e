"""A callback for the moment when a backward pass has finished, before the loop can clip its gradients."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle


class BackwardEnd:
    """Calls `callback` once after each backward pass that reaches a watched parameter.

    Under DDP this comes before the averaged gradients are written back, so it sees the rank's own.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._handles: list[RemovableHandle] = []
        self._queued: set[int] = set()

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """Watch these parameters and no others."""
        for handle in self._handles:
            handle.remove()
        self._handles = [p.register_post_accumulate_grad_hook(self._queue) for p in parameters if p.is_leaf]

    def _queue(self, *_: object) -> None:
        task = torch._C._current_graph_task_id()
        if task not in self._queued and task != -1:
            self._queued.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _finish(self) -> None:
        # Reentrant checkpointing runs a backward pass inside a node of the outer one, which has yet to end.
        if (outer := torch._C._current_autograd_node()) is not None:
            outer.register_hook(self._queue)
            return
        self._queued.clear()
        self._callback()
