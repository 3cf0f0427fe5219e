"""Keeps what a guard would have noted of a step, for one that can only be built after the step's backward pass."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot._distributed.ranks import has_several_ranks
from surefoot._guard.global_hooks import listener_of
from surefoot._guard.guard import observers
from surefoot._guard.hooks import Hooks
from surefoot._patching import own_calls, wrap
from surefoot._recording import Recording, is_handled, recorder
from surefoot._state.buffers import SavedBuffers
from surefoot._stats.finite import as_scalar
from surefoot._step import MicroBatch


class FirstPass(ExitStack):
    """Listens to the recorder until it is closed."""

    calls_its_model = False

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self._may_skip, self._thread = options["on_fault"] != "stop", threading.get_ident()
        self._noted = MicroBatch()
        self._buffers: dict[int, SavedBuffers] = {}
        if options.get("record", True) and not has_several_ranks():
            self.callback(recorder.subscribe(self).remove)
            self.callback(wrap(torch.autograd, "backward", self._backward))
            observers.append(self._guard_built)
            self.callback(observers.remove, self._guard_built)
            recorder.restart()
            self._read_calls(on=True)
            self.callback(self._read_calls, on=False)

    def _read_calls(self, *, on: bool) -> None:
        with recorder.paused() as thread:
            thread.show_calls_to(self, on=on)

    def enters(self, module: nn.Module) -> bool:
        return False

    def read(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """A parameter that is made in this step is no input, and a replay must not make it anew."""
        if isinstance(result, Tensor) and result.requires_grad and result.is_leaf:
            recorder.forget([result])

    def module_called(self, module: nn.Module) -> bool:
        if id(module) not in self._buffers and self._thread == threading.get_ident():
            self._buffers[id(module)] = SavedBuffers(module)
            self._buffers[id(module)].save()
        return False

    def invalid_argument(self, error: Exception, recording: Recording) -> bool:
        is_training = self._thread == threading.get_ident() and torch.is_grad_enabled()
        if not (self._may_skip and is_training) or is_handled(error):
            return False
        if self._noted.error is None:
            self._noted.error, self._noted.recordings["error"] = error.with_traceback(None), recording
        return True

    def _backward(self, backward: Callable[..., None], loss: Any, *args: Any, **kwargs: Any) -> None:
        root = loss[0] if isinstance(loss, (list, tuple)) and len(loss) == 1 else loss
        if own_calls.depth or self._thread != threading.get_ident() or not isinstance(root, Tensor):
            return backward(loss, *args, **kwargs)
        with recorder.paused():
            if self._noted.bad_value() is None and (recording := recorder.capture(root)):
                self._noted.loss, self._noted.recordings["loss"] = as_scalar("loss", root), recording
            backward(loss, *args, **kwargs)
            for buffers in reversed(self._buffers.values()):  # the guard would take their NaN to be meant
                if buffers.newly_nonfinite():
                    buffers.restore()
        return None

    def _guard_built(self, hooks: Hooks) -> None:
        if hooks.controller.members and self._thread == threading.get_ident() and self._noted.bad_value():
            micro_batch, noted = hooks.controller.passes.micro_batch(), self._noted
            micro_batch.loss, micro_batch.error, micro_batch.recordings = noted.loss, noted.error, noted.recordings

    def raise_if_unguarded(self, optimizers: list[Optimizer]) -> None:
        """An error was withheld because a guard was going to skip the step."""
        if self._noted.error and not any(map(listener_of, optimizers)):
            raise self._noted.error
