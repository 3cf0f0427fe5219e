"""Reports the updates of one guard's optimizers to its controller, and withholds those that it rejects."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import finalize, ref

import torch
from torch.amp import GradScaler
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.hooks import RemovableHandle

from surefoot._checks import When
from surefoot._compat import grad_scaler
from surefoot._compat.attributes import run_last
from surefoot._compat.compiler import eagerly
from surefoot._compat.cuda import is_capturing
from surefoot._compat.deepspeed import ZeRO
from surefoot._guard import global_hooks
from surefoot._guard.controller import StepController
from surefoot._guard.cuda_graphs import CAPTURED
from surefoot._guard.errors import GUARDED
from surefoot._guard.members import Update
from surefoot._patching import wrap
from surefoot._recording import recorder
from surefoot._recording.thread import local
from surefoot._state.optimizer import gradients_of, inner_optimizers, parameters_of
from surefoot._stats.pre_clip import Clipped

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_ONE_BY_ONE = "each parameter has an optimizer of its own, which {}. To guard it, use one optimizer for all."


class _Rejected(BaseException):
    """Leaves `optimizer.step` from inside its closure, with the loss."""


class Hooks:
    """One guard's hooks. Its optimizers keep it alive, and nothing global does.

    torch's own optimizers do nothing when every gradient is None, so step hooks can check them. Others may crash,
    move the weights or count the step, so their `step` is wrapped, and for a rejected update it is never called.
    """

    def __init__(self, controller: StepController) -> None:
        self.controller = controller
        #: The guarded optimizer that each one is, or is inside of.
        self._outer: dict[ref[Optimizer], ref[Optimizer]] = {}
        self._undo = ExitStack()
        self._updates: Counter[ref[Optimizer]] = Counter()
        #: For each scheduler, the update that it last followed, and whether it had followed the one before.
        self._followed: dict[int, tuple[int, bool]] = {}
        #: For each scheduler that is given a metric, how much had been skipped or dropped when it last was.
        self._skips_seen: dict[int, int] = {}
        #: The updates that are running.
        self._running: dict[ref[Optimizer], Update] = {}
        #: A wrapper that had no gradients yet, whose update is checked when it calls the optimizer inside it.
        self._unchecked: ref[Optimizer] | None = None
        self._uncompiled = eagerly(lambda function, *args: function(*args))
        for optimizer in controller.components.stepped_optimizers:
            self._add_optimizer(optimizer)
        if controller.options.record:
            for listener in (controller.passes, controller.errors):
                self._undo.callback(recorder.subscribe(listener).remove)
            recorder.forget(controller.components.parameters())
        self._undo.callback(global_hooks.add(self))
        for optimizer in controller.components.stepped_optimizers:
            self._release_with(optimizer)

    def add_member(self, optimizer: Optimizer) -> None:
        """Take in the optimizer of one more parameter, which is about to step for the first time."""
        assert self.controller.members
        self.controller.members.add(optimizer)
        self._add_optimizer(optimizer)
        self._release_with(optimizer)

    def _release_with(self, optimizer: Optimizer) -> None:
        watcher = finalize(optimizer, _optimizer_freed, ref(self))
        watcher.atexit = False
        self._undo.callback(watcher.detach)

    def outer(self, optimizer: Any) -> Optimizer | None:
        """Return the guarded optimizer that this one is or is inside of, if there is one."""
        found = self._outer.get(ref(optimizer)) if isinstance(optimizer, Optimizer) else None
        return found() if found else None

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        for each in (optimizer, *inner_optimizers(optimizer)):
            if earlier := global_hooks.listener_of(each):  # as when a notebook's cell is run again
                earlier.close()
            self._outer[ref(each)] = ref(optimizer)
            GUARDED.add(each)
            if zero := self.controller.components.zero:
                self._hook_engine(zero)
            elif _needs_wrapping(optimizer):
                self._undo.callback(self._wrap_step(each))
            else:
                check = self._undo.enter_context(each.register_step_pre_hook(eagerly(self._pre_hook)))
                self._undo.enter_context(each.register_step_post_hook(eagerly(self._end)))
                self._undo.callback(wrap(each, "step", functools.partial(self._hooked_step, ref(each), check)))

    def release(self) -> None:
        """Once no optimizer is left, undo the hooks, whose reference cycles would keep the model until a collection."""
        if not self.controller.components.stepped_optimizers:
            self.controller.components.optimizer_set = None
            self._undo.close()
            self.controller.state.close()
            recorder.clear()

    def close(self) -> None:
        for outer in list(self._running):
            self._abort(outer)
        if not self.controller.closed:  # by now a newer guard may have them
            GUARDED.difference_update(filter(None, (reference() for reference in self._outer)))
        self.controller.close()
        self._undo.close()

    def give_up(self, reason: str = CAPTURED) -> None:
        """Leave alone a run whose updates cannot be withheld, such as those in a CUDA graph."""
        self.controller.give_up(reason)
        self.close()

    def _wrap_step(self, optimizer: Optimizer) -> Callable[[], None]:
        return wrap(optimizer, "step", functools.partial(self._step, self._outer[ref(optimizer)]))

    def _hooked_step(
        self, outer: ref[Optimizer], check: RemovableHandle, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.compiler.is_compiling():
            clipped = None if (thread := local.thread) is None else thread.clipped
            if run_last(check) and thread and isinstance(clipped, Clipped):  # another hook may change the gradients
                thread.clipped = None
                thread.update_mode()
                self.controller.phases.pre_clip.note_untouched(clipped, self.controller.phases.step)
            del clipped  # it holds the gradients, which a fault frees for its replays
        try:
            return step(*args, **kwargs)
        except BaseException:  # no hook is called when a step raises
            self._abort(outer)
            raise

    def _pre_hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        rest, kwargs = self._start(optimizer, args[1:], kwargs, False)
        return (args[0], *rest), kwargs

    def _step(self, outer: ref[Optimizer], step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (optimizer := self._uncompiled(self._not_running, outer)) is None:
            return step(*args, **kwargs)
        try:
            args, kwargs = self._uncompiled(self._start, optimizer, args, kwargs, True)
            result = step(*args, **kwargs)
        except _Rejected as rejected:
            (result,) = rejected.args
        except BaseException:
            self._abort(outer)
            raise
        self._uncompiled(self._end, optimizer)
        return result

    def _not_running(self, outer: ref[Optimizer]) -> Optimizer | None:
        """Return the optimizer whose update begins. If it has begun, this is the call of one inside it."""
        if outer not in self._running:
            self._unchecked = None
            return outer()
        if self._unchecked == outer and (optimizer := outer()):
            self._unchecked = None
            if not self.controller.phases.check_update(optimizer):
                raise _Rejected(None)
        return None

    def _start(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], is_wrapped: bool
    ) -> Arguments:
        """Check the update, or return arguments whose closure will."""
        closure = kwargs.get("closure", args[0] if args else None)
        if not callable(closure):
            # A wrapper may make gradients that no backward pass has left, as Opacus does from those of each sample.
            may_wait = is_wrapped and not self.controller.members
            if may_wait and self.controller.step.gradients is None and inner_optimizers(optimizer):
                self._unchecked = ref(optimizer)
                self._begin(optimizer, checks_later=True)
            elif not self._begin(optimizer) and is_wrapped:
                raise _Rejected(None)
            return args, kwargs
        is_sam = gradients_of(parameters_of(optimizer)) and inner_optimizers(optimizer)
        self._begin(optimizer, has_closure=True, moves_weights_first=isinstance(optimizer, LBFGS) or bool(is_sam))
        if ref(optimizer) not in self._running:  # the guard has given up
            return args, kwargs
        last_good: list[Any] = []

        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            with recorder.paused().resumed():
                loss = closure(*args, **kwargs)
            self.controller.passes.closure_returned(loss)
            if self.controller.phases.check_update(optimizer):
                last_good[:] = [loss]
            elif is_wrapped:
                raise _Rejected(loss)
            # The line search of LBFGS can crash on a NaN, before the guard has put things back.
            return last_good[0] if last_good else loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked_closure}
        return (checked_closure, *args[1:]), kwargs

    def _begin(self, optimizer: Optimizer, **how: bool) -> bool:
        """Run the controller's update as far as the optimizer's own part, and return whether that may run."""
        if is_capturing():
            self.give_up()
            return True
        if (members := self.controller.members) and how:
            self.give_up(_ONE_BY_ONE.format("takes a closure"))
            return True
        if (key := ref(optimizer)) in self._running:  # one that raised where no wrapper saw it
            self._abort(key)
        self._updates[key] += 1
        is_allowed = next(update := members.update(optimizer) if members else self.controller.update(optimizer, **how))
        self._running[key] = update
        return is_allowed

    def _end(self, optimizer: Optimizer, *_: object) -> None:
        if update := self._running.pop(ref(optimizer), None):
            next(update, None)

    def _abort(self, outer: ref[Optimizer]) -> None:
        if update := self._running.pop(outer, None):
            update.close()

    def _hook_engine(self, zero: ZeRO) -> None:
        """DeepSpeed calls the optimizer once for each group, and not at all for an update that it drops."""
        controller, engine, optimizer = self.controller, zero.engine, zero.optimizer

        def update(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._begin(optimizer, checks_later=True)
            try:
                result = step(*args, **kwargs)
            except BaseException:
                self._abort(ref(optimizer))
                raise
            self._end(optimizer)
            return result

        def unrecorded(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with recorder.paused():
                return method(*args, **kwargs)

        check = controller.phases.check_update
        self._undo.callback(zero.around_update(update, lambda is_dropped: check(optimizer, overflow=is_dropped)))
        self._undo.callback(zero.around_loss_scaling(global_hooks.note_scaled_loss))
        for name in ("allreduce_gradients", "step"):
            self._undo.callback(wrap(engine, name, unrecorded))
        if engine.lr_scheduler is not None:
            controller.components.add_scheduler(engine.lr_scheduler)

    def scaler_step(self, step: Callable[[], Any], scaler: GradScaler, optimizer: Optimizer) -> Any:
        """On an overflow a scaler never calls an unfused optimizer, so that update is reported from here."""
        controller, outer = self.controller, self.outer(optimizer) or optimizer
        if controller.members:
            self.give_up(_ONE_BY_ONE.format("is stepped by a GradScaler"))
            return step()
        controller.components.scaler = scaler
        updates, result = self._updates[ref(outer)], None
        was_unscaled = controller.options.drop_samples and grad_scaler.is_unscaled(scaler, optimizer)
        # A scaler refuses an optimizer whose gradients are gone, as they are after a fault at an earlier one.
        if not controller.skipped or gradients_of(parameters_of(optimizer)):
            with ExitStack() as stack, recorder.paused():
                stack.callback(self._abort, ref(outer))
                if _needs_wrapping(outer):  # Accelerate puts back the `step` that it first saw
                    stack.callback(self._wrap_step(optimizer))
                result = step()
                while self._updates[ref(outer)] == updates and controller.phases.drops and not controller.closed:
                    with grad_scaler.before_step(scaler, optimizer, was_unscaled=was_unscaled):
                        if not controller.phases.redo_overflow(outer):
                            break
                        result = step()
        if self._updates[ref(outer)] == updates and not controller.closed:
            self._begin(outer, overflow=True)
            self._end(outer)
        return result

    def holds(self, scheduler: LRScheduler, metric: Any) -> bool:
        """Note a scheduler's step, and return whether it belongs to a skipped update, or its metric includes one."""
        if self._follows_skipped_update(scheduler):
            return True
        if metric is not None or scheduler.last_epoch == 0:
            checks = self.controller.state.checks
            history = checks.histories.get(self._outer[ref(scheduler.optimizer)])
            with recorder.paused():
                found = checks.run_alone(When.SCHEDULER, scheduler, metric, history) if history else []
                self.controller.actions.warn_alone(found)
        if not isinstance(scheduler, ReduceLROnPlateau) or metric is None:
            return False
        skips = sum(map(self.controller.state.log.counts.__getitem__, ("skips", "rollbacks", "dropped_samples")))
        if math.isfinite(metric):
            self._skips_seen[id(scheduler)] = skips
        elif skips > self._skips_seen.get(id(scheduler), 0):  # a running mean keeps its NaN
            self.controller.actions.warn_of_held_scheduler(type(scheduler).__name__)
            return True
        return False

    def _follows_skipped_update(self, scheduler: LRScheduler) -> bool:
        """One that steps once per epoch never does."""
        controller, step = self.controller, self.controller.step
        update = self._updates[self._outer[ref(scheduler.optimizer)]]
        followed, is_per_update = self._followed.get(id(scheduler), (0, False))
        is_per_update = is_per_update if update == followed else update == followed + 1
        self._followed[id(scheduler)] = update, is_per_update
        if step.delimited and controller.components.given_schedulers:
            return False  # the backup restores those at the end of the iteration
        controller.components.add_scheduler(scheduler)
        return is_per_update and step.rejection is not None and not step.rejection.applied


def _needs_wrapping(optimizer: Optimizer) -> bool:
    return not type(optimizer).__module__.startswith("torch.optim.")


def _optimizer_freed(reference: ref[Hooks]) -> None:
    if hooks := reference():
        hooks.release()
