"""Adds the guard's callback to a Hugging Face Trainer for one call of `train`."""

from typing import Any

from surefoot._auto.sweeps import leave_script_running
from surefoot._failures import failures
from surefoot._guard.global_hooks import listener_of
from surefoot.integrations.huggingface import GuardCallback
from surefoot.integrations.huggingface._trainer import bare_optimizer, calling_trainer


class AutoGuardCallback(GuardCallback):
    """Removes itself if the program has its own guard, or a set-up that the callback does not support.

    An optimizer that is then left without a guard is found as any other is, and is guarded or reported.
    """

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer = calling_trainer(self)
        self._close()
        if listener_of(bare_optimizer(trainer)):  # this callback is the last, so the program's own has begun
            return self.remove(trainer)
        try:
            super().on_train_begin(*args, **kwargs)
        except failures():
            return self.remove(trainer)
        if hooks := listener_of(bare_optimizer(trainer)):
            leave_script_running(hooks.controller)
        return None

    def add(self, trainer: Any) -> None:
        trainer.add_callback(self)

    def remove(self, trainer: Any) -> None:
        handler = trainer.callback_handler
        handler.callbacks = [callback for callback in handler.callbacks if callback is not self]
