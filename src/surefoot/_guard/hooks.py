"""Reports the updates of one guard's optimizers to its controller, and withholds those that it rejects."""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from surefoot._compat.deepspeed import ZeRO
from surefoot._guard import global_hooks
from surefoot._guard.controller import StepController
from surefoot._guard.withheld_errors import GUARDED
from surefoot._patching import wrap
from surefoot._recording import recorder
from surefoot._state.optimizer import inner_optimizers, parameters_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Rejected(BaseException):
    """Leaves `optimizer.step` from inside its closure, with the loss."""


class Hooks:
    """One guard's hooks. Its optimizers keep it alive, and nothing global does.

    torch's own optimizers do nothing when every gradient is None, so step hooks can check them. Others may crash,
    move the weights or count the step, so their `step` is wrapped, and for a rejected update it is never called.
    """

    #: The guard lives as long as its hooks do, so that `auto` can list it without holding it.
    guard: object

    def __init__(self, controller: StepController) -> None:
        self.controller = controller
        #: The guarded optimizer that each one is, or is inside of.
        self.outer: dict[Optimizer, Optimizer] = {}
        self._undo = ExitStack()
        self._undo.callback(GUARDED.difference_update, self.outer)
        self._updates: Counter[Optimizer] = Counter()
        #: For each scheduler, the update that it last followed, and whether it had followed the one before.
        self._followed: dict[int, tuple[int, bool]] = {}
        self._is_wrapping = self._is_paused = False
        self._uncompiled = torch.compiler.disable(lambda function, *args: function(*args))
        for optimizer in controller.components.optimizers:
            self.add_optimizer(optimizer)
        if controller.options.record:
            self._undo.callback(recorder.subscribe(controller).remove)
            recorder.forget(controller.components.parameters())
        self._undo.callback(global_hooks.add(self))

    def add_optimizer(self, optimizer: Optimizer) -> None:
        for each in (optimizer, *inner_optimizers(optimizer)):
            if earlier := global_hooks.listener_of(each):  # as when a notebook's cell is run again
                earlier.close()
            self.outer[each] = optimizer
            GUARDED.add(each)
            if zero := self.controller.components.zero:
                self._hook_engine(zero)
            elif self._needs_wrapping(each):
                self._undo.callback(self._wrap_step(each))
            else:
                self._undo.enter_context(each.register_step_pre_hook(torch.compiler.disable(self._pre_hook)))
                self._undo.enter_context(each.register_step_post_hook(torch.compiler.disable(self._post_hook)))
                self._undo.callback(wrap(each, "step", self._report))  # no hook is called when a step raises

    def close(self) -> None:
        self._pause(False)
        self.controller.close()
        self._undo.close()

    def _needs_wrapping(self, optimizer: Optimizer) -> bool:
        return not type(self.outer[optimizer]).__module__.startswith("torch.optim.")

    def _wrap_step(self, optimizer: Optimizer) -> Callable[[], None]:
        return wrap(optimizer, "step", functools.partial(self._step, self.outer[optimizer]))

    def _pre_hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        rest, kwargs = self._start(optimizer, args[1:], kwargs)
        return (args[0], *rest), kwargs

    def _post_hook(self, optimizer: Optimizer, *_: object) -> None:
        self._end(optimizer)

    def _step(self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_wrapping:  # a wrapper calls the optimizer inside it
            return step(*args, **kwargs)
        result, self._is_wrapping = None, True
        try:
            args, kwargs = self._uncompiled(self._start, optimizer, args, kwargs)
            result = step(*args, **kwargs)
        except _Rejected as rejected:
            (result,) = rejected.args
        except BaseException:
            self._abort()
            raise
        finally:
            self._is_wrapping = False
        self._uncompiled(self._end, optimizer)
        return result

    def _start(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Check the update, or return arguments whose closure will."""
        closure = kwargs.get("closure", args[0] if args else None)
        closure = closure if callable(closure) else None
        has_gradients = closure is not None and any(p.grad is not None for p in parameters_of(optimizer))
        moves_first = isinstance(optimizer, LBFGS) or (has_gradients and bool(inner_optimizers(optimizer)))
        self._updates[optimizer] += 1
        self._pause(True)
        self._report(
            self.controller.update_started, optimizer, has_closure=bool(closure), moves_weights_first=moves_first
        )
        if closure is None:
            self._check(optimizer, None)
            return args, kwargs
        last_good: list[Any] = []

        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            self._pause(False)
            loss = closure(*args, **kwargs)
            self._pause(True)
            self.controller.closure_returned(loss)
            if self._check(optimizer, loss):
                last_good[:] = [loss]
            # The line search of LBFGS can crash on a NaN, before the guard has put things back.
            return last_good[0] if last_good else loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked_closure}
        return (checked_closure, *args[1:]), kwargs

    def _check(self, optimizer: Optimizer, loss: Any) -> bool:
        allowed = self._report(self.controller.check_update, optimizer)
        if self._is_wrapping and not allowed:
            raise _Rejected(loss)
        return allowed

    def _end(self, optimizer: Optimizer) -> None:
        self._report(self.controller.update_ended, optimizer)
        self._pause(False)

    def _report(self, event: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return event(*args, **kwargs)
        except BaseException:
            self._abort()
            raise

    def _abort(self) -> None:
        self.controller.update_failed()
        self._pause(False)

    def _pause(self, paused: bool) -> None:
        """Keep the optimizer's own calls out of the recording."""
        if paused != self._is_paused:
            self._is_paused = paused
            recorder.pause() if paused else recorder.resume()

    def _hook_engine(self, zero: ZeRO) -> None:
        """DeepSpeed calls the optimizer once for each group, and not at all for an update that it drops."""
        controller, engine, optimizer = self.controller, zero.engine, zero.optimizer

        def update(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._updates[optimizer] += 1
            self._report(controller.update_started, optimizer, has_closure=False, moves_weights_first=False)
            result = self._report(step, *args, **kwargs)
            self._report(controller.update_ended, optimizer)
            return result

        def check(is_dropped: bool) -> bool:
            return controller.check_update(optimizer, overflow=is_dropped)

        def unrecorded(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with recorder.paused():
                return method(*args, **kwargs)

        self._undo.callback(zero.around_update(update, check))
        self._undo.callback(zero.around_loss_scaling(global_hooks.note_scaled_loss))
        for name in ("allreduce_gradients", "step"):
            self._undo.callback(wrap(engine, name, unrecorded))
        if engine.lr_scheduler is not None:
            controller.components.add_scheduler(engine.lr_scheduler)

    def scaler_step(self, step: Callable[[], Any], scaler: GradScaler, optimizer: Optimizer) -> Any:
        """On an overflow a scaler never calls an unfused optimizer, so that update is reported from here."""
        controller, outer = self.controller, self.outer[optimizer]
        controller.components.scaler = scaler
        updates, result = self._updates[outer], None
        # A scaler refuses an optimizer whose gradients are gone, as they are after a fault at an earlier one.
        if not controller.skipped or any(p.grad is not None for p in parameters_of(optimizer)):
            with ExitStack() as stack, recorder.paused():
                if self._needs_wrapping(optimizer):  # Accelerate puts back the `step` that it first saw
                    stack.callback(self._wrap_step(optimizer))
                result = self._report(step)
        if self._updates[outer] == updates:
            self._updates[outer] += 1
            self._pause(True)
            self._report(controller.update_started, outer, has_closure=False, moves_weights_first=False)
            self._report(controller.check_update, outer, overflow=True)
            self._end(outer)
        return result

    def holds(self, scheduler: LRScheduler) -> bool:
        """Note a scheduler's step, and return whether it belongs to a skipped update. One per epoch never does."""
        controller, step = self.controller, self.controller.step
        update = self._updates[self.outer[scheduler.optimizer]]
        followed, is_per_update = self._followed.get(id(scheduler), (0, False))
        is_per_update = is_per_update if update == followed else update == followed + 1
        self._followed[id(scheduler)] = update, is_per_update
        if step.delimited and controller.components.given_schedulers:
            return False  # the backup restores those at the end of the iteration
        controller.components.add_scheduler(scheduler)
        return is_per_update and step.rejection is not None and not step.rejection.applied
