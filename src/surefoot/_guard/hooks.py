"""Connects the engine to optimizers and a GradScaler, and disconnects it."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot._guard.evidence import parameters_of
from surefoot._guard.run import Run


class Listener(Protocol):
    skipped: bool

    def imply_loss(self, loss: Any) -> None: ...
    def enter_update(self, optimizer: Optimizer) -> None: ...
    def judge_update(self, optimizer: Optimizer, overflow: bool = False) -> bool: ...
    def leave_update(self, optimizer: Optimizer) -> None: ...


class Hooks:
    """Uses hooks where torch has them, since replacing an optimizer's `step` upsets its schedulers."""

    def __init__(self, run: Run, listener: Listener) -> None:
        self._run, self._listener = run, listener
        self._stepped = False
        before, after = torch.compiler.disable(self._before_step), torch.compiler.disable(self._after_step)
        self._handles = [optimizer.register_step_pre_hook(before) for optimizer in run.optimizers]
        self._handles += [optimizer.register_step_post_hook(after) for optimizer in run.optimizers]
        if run.scaler:
            # A scaler has no hooks, and on overflow it never calls an unfused optimizer.
            vars(run.scaler).update(
                scale=_Override(run.scaler, "scale", self._scale),
                step=_Override(run.scaler, "step", self._step),
            )

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for name in ("scale", "step") if self._run.scaler else ():
            vars(self._run.scaler).pop(name, None)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        self._stepped = True
        self._listener.enter_update(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._listener.judge_update(optimizer)
            return None

        last_good: list[Any] = []

        def judged_closure() -> Any:
            loss = closure()
            self._listener.imply_loss(loss)
            if self._listener.judge_update(optimizer):
                last_good[:] = [loss]
            # The line search of LBFGS can crash on a NaN, before the guard has put things back.
            return last_good[0] if last_good else loss

        if len(args) > 1:
            return (args[0], judged_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": judged_closure}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._listener.leave_update(optimizer)

    def _scale(self, scale: Callable[..., Any], outputs: Any) -> Any:
        if isinstance(outputs, Tensor):
            self._listener.imply_loss(outputs)
        return scale(outputs)

    def _step(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._listener.skipped and all(parameter.grad is None for parameter in parameters_of(optimizer)):
            return None  # a fault at an earlier optimizer has cleared its gradients, which a scaler refuses
        self._stepped = False
        result = step(optimizer, *args, **kwargs)
        if not self._stepped and optimizer in self._run.optimizers:
            self._listener.enter_update(optimizer)
            self._listener.judge_update(optimizer, overflow=True)
            self._listener.leave_update(optimizer)
        return result


class _Override:
    """Stands in for one method of one object, and is left out of that object's copies and pickles."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._original = functools.partial(getattr(type(owner), name), owner)
        self._around = around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._original.func, *self._original.args)
