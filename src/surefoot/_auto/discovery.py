"""Builds a guard for new optimizers when their first forward or backward pass begins.

By then the program has moved, wrapped and compiled its models, and a fault in that very step can still be undone.
Optimizers that are waiting at that time share the guard. That is right for Muon with AdamW, and also for a GAN or an
actor and its critics: one's bad values reach the other, and a rollback must take all of them back together.
"""

import gc
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from surefoot._auto.divergence import divergence_default
from surefoot._auto.ensembles import Ensemble
from surefoot._auto.models import by_name, class_name, find_models, parameter_ids, trains
from surefoot._auto.per_parameter import MAX_TOGETHER, LateOptimizers, in_backward, members_with
from surefoot._auto.summary import Summary
from surefoot._auto.sweeps import leave_script_running
from surefoot._auto.unguarded import UnguardedRuns
from surefoot._compat.backward_end import in_backward_pass
from surefoot._compat.compiler import around_eagerly, eagerly
from surefoot._compat.cuda import is_capturing
from surefoot._compat.heap import instances_of
from surefoot._compat.subclasses import is_fake
from surefoot._distributed.parallel import DataParallel, unsupported_set_up
from surefoot._distributed.ranks import has_several_ranks
from surefoot._guard import Guard, StepController, attach
from surefoot._guard.cuda_graphs import CAPTURED
from surefoot._guard.global_hooks import listener_of
from surefoot._guard.guard import guard_of, observers
from surefoot._guard.hooks import Hooks
from surefoot._patching import PatchGroup, own_calls
from surefoot._recording import recorder
from surefoot._state.optimizer import inner_optimizers, parameters_of, updated_parameters
from surefoot._state.optimizer_set import OptimizerSet

T = TypeVar("T")

# The share of the program's time that may go into freeing the models of earlier runs.
_COLLECTION_SHARE = 0.02


class _Origin(NamedTuple):
    """Optimizers that differ in this belong to different runs."""

    thread: int
    #: Whether it had been used when it was found, as that of an earlier model in a notebook has.
    has_trained: bool


class Discovery:
    """Holds optimizers and guards only weakly. It watches the program's passes only while an optimizer is waiting."""

    def __init__(self, options: dict[str, Any], summary: Summary, runs: UnguardedRuns) -> None:
        self._options, self._summary, self._runs, self._known = options, summary, runs, runs.built
        self._late = LateOptimizers(self._take_late)
        #: Those without a guard yet.
        self._waiting: weakref.WeakKeyDictionary[Optimizer, _Origin] = weakref.WeakKeyDictionary()
        #: Those that have been among too many to be one run.
        self._separate: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        #: Those whose modules have been called outside any parallel model since the last backward pass.
        self._called_unwrapped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._refused: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        #: The hooks of every guard in the process, oldest first; and those of the guards that were built here.
        self._all: weakref.WeakKeyDictionary[Hooks, None] = weakref.WeakKeyDictionary()
        self._built: weakref.WeakSet[Hooks] = weakref.WeakSet()
        #: Modules that are known to start nothing, by id, since a module need not be hashable.
        self._unrelated: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        #: Those whose models get a guard each at the next backward pass.
        self._to_divide: list[Ensemble] = []
        self._has_acted = False
        self._next_collection = 0.0
        self._unsubscribe: Callable[[], object] | None = None
        self._undo = ExitStack()
        self._undo.callback(self._late.forget)
        observers.append(self._guard_built)
        self._undo.callback(observers.remove, self._guard_built)
        self._undo.callback(_PATCHES.subscribe(self))
        self._undo.enter_context(register_optimizer_step_pre_hook(eagerly(self._step_started)))

    @property
    def guards(self) -> list[Guard]:
        return [guard_of(hooks) for hooks, controller in self._controllers().items() if not controller.closed]

    def note(self, optimizer: Optimizer) -> None:
        """Take in an optimizer that may be new. Its own constructor may still be running."""
        if not (optimizer in self._known or own_calls.depth or isinstance(optimizer, OptimizerSet)):
            self._known.add(optimizer)
            self._late.note(optimizer)
            self._wait_for([optimizer])

    def start_over(self, concerns: Callable[[Optimizer], bool] = lambda _: True) -> None:
        """Have guards built anew, and refused optimizers tried again, at their next pass."""
        for hooks, controller in self._controllers().items():
            optimizers = controller.components.stepped_optimizers
            if hooks in self._built and not controller.closed and any(map(concerns, optimizers)):
                self._wait_for(optimizers)
                self._built.discard(hooks)
                hooks.close()
        for optimizer in list(filter(concerns, self._refused)):
            self._summary.refusals.pop(self._refused.pop(optimizer), None)
            self._wait_for([optimizer])

    def explain(self, error: BaseException) -> None:
        """Add a diagnosis to an error or an exit that is ending the program, if a bad value has caused it."""
        with suppress(Exception):
            for controller in reversed(self._controllers().values()):
                if not controller.closed:
                    controller.errors.ends_run(error)

    def count_last_steps(self) -> None:
        """End the steps that only a next forward pass would have ended, where that needs no other rank."""
        for controller in self._controllers().values():
            if not controller.closed:
                controller.errors.endings.explain_left_loop()
        for hooks in list(self._built):
            if hooks.controller.components.ranks.size == 1:
                hooks.close()

    def close(self) -> None:
        for hooks in list(self._built):
            hooks.close()
        self._waiting.clear()
        self._update_recording()
        self._undo.close()

    # Events.

    def module_called(self, module: nn.Module) -> None:
        if not torch.is_grad_enabled():
            self._has_acted |= module.training
        elif id(module) not in self._unrelated and not own_calls.depth:
            self._unrelated[id(module)] = module
            ids = parameter_ids(module)
            in_use = [optimizer for optimizer in self._unguarded() if trains(optimizer, ids)]
            # Every rank calls a DDP, FSDP or DeepSpeed model at the same point. Any other call may be one rank's alone.
            if not self._needs_parallel_model() or _is_parallel(module):
                self._start(in_use, module)
            else:
                self._called_unwrapped.update(in_use)

    calls_its_model = False

    def backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Catch what calls no module that the recorder sees: bare tensors, and compiled functions."""
        if not (self._waiting or self._to_divide) or own_calls.depth or in_backward_pass() or is_capturing():
            return backward(*args, **kwargs)
        with recorder.paused():
            while self._to_divide:
                self._divide(self._to_divide.pop())
            self._late.forget()
            if not has_several_ranks():
                self._start(in_backward(self._alike(None)) or self._together(None), None)
            else:  # the guard must see whether this pass communicates
                self._start([each for each in self._unguarded() if self._bypasses_ddp(each)], None)
                self._called_unwrapped.clear()
            # Gradients from before may be those of a finished run, which only some ranks have yet to collect.
            unused = [each for each in self._unguarded() if not _has_gradients(each)]
            backward(*args, **kwargs)
            return self._start([each for each in unused if each in self._waiting and _has_gradients(each)], None)

    def _step_started(self, optimizer: Optimizer, *_: object) -> None:
        """Catch a first step whose passes run in its closure. torch calls an optimizer's own hooks after this one."""
        self._runs.passes = 0
        if id(optimizer) not in self._runs.stepped:
            self._runs.note_first_step(optimizer)
        if optimizer not in self._waiting:
            return
        if is_capturing():
            del self._waiting[optimizer]
            self._summary.refuse(_title(None, [optimizer]), CAPTURED)
            self._update_recording()
        elif not own_calls.depth:
            with recorder.paused():
                self._start([each for each in self._unguarded() if each is optimizer], None)

    def _take_late(self, optimizer: Optimizer) -> bool:
        """Add an optimizer to the set that the latest backward pass has reached, or else start a set with it."""
        if own_calls.depth or is_capturing() or optimizer not in self._unguarded() or not _has_values(optimizer):
            return False
        with recorder.paused():
            for hooks, controller in reversed(self._controllers().items()):
                is_open = hooks in self._built and not controller.closed
                is_here = is_open and controller.phases.thread == threading.get_ident()
                if is_here and controller.members and controller.members.has_latest_pass:
                    del self._waiting[optimizer]
                    hooks.add_member(optimizer)
                    break
            else:
                leaves, (own,) = self._runs.latest_leaves(), parameters_of(optimizer)
                taken = set(map(id, updated_parameters(self._known)))
                expected = [each for each in leaves if id(each) not in taken] if id(own) in map(id, leaves) else []
                self._build_for(OptimizerSet.of([optimizer], expected), None)
            self._update_recording()
        return listener_of(optimizer) is not None

    def ddp_built(self, init: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
        """A guard from before knows nothing of the other ranks."""
        init(model, *args, **kwargs)
        ids = parameter_ids(model)
        self.start_over(lambda optimizer: trains(optimizer, ids))

    def join_built(self, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A guard from before would raise at its next step, where a new one is refused."""
        init(*args, **kwargs)
        runs = [controller.components for controller in self._controllers().values()]
        self.start_over(lambda optimizer: any(optimizer in run.optimizers and run.parallel.joined for run in runs))

    def _optimizer_freed(self, reference: "weakref.ref[StepController]") -> None:
        """Let go of its model, which the guard of the others holds. A collection may have interrupted that guard."""
        if (controller := reference()) is None or controller.phases.thread != threading.get_ident():
            return
        if not (recorder.paused().pauses or controller.state.stop):
            self.start_over(controller.components.optimizers.__contains__)
            recorder.clear()

    def _guard_built(self, hooks: Hooks) -> None:
        controller, components = hooks.controller, hooks.controller.components
        self._summary.rank = components.ranks.rank
        self._summary.add(
            _title(components.model, components.optimizers), controller.state.log, controller.state.checks.verdicts
        )
        for earlier, replaced in self._controllers().items():
            if earlier in self._built and replaced.closed:  # the new guard may have taken only some of its optimizers
                self._built.discard(earlier)
                if not set(components.stepped_optimizers).isdisjoint(replaced.components.stepped_optimizers):
                    self._wait_for(replaced.components.stepped_optimizers)
        self._all[hooks] = None
        self._unguarded()
        self._update_recording()

    # Building a guard.

    def _start(self, in_use: list[Optimizer], called: nn.Module | None) -> None:
        """Guard the optimizers that are in use, and those that are taken to train together with them."""
        in_use = list(filter(_has_values, in_use))
        if in_use and (members := members_with(in_use, self._alike(in_use[0]))):
            self._build_for(OptimizerSet.of(list(filter(_has_values, members))), called)
        elif in_use:
            others = self._together(in_use[0]) if called is not None or not has_several_ranks() else []
            others = list(filter(_has_values, others)) if self._separate.isdisjoint(in_use) else []
            self._build_for(list(dict.fromkeys(in_use + others)), called)
        self._update_recording()

    def _divide(self, ensemble: Ensemble) -> None:
        runs = ensemble.by_model()
        self.start_over(lambda optimizer: any(optimizer in run for run in runs))
        for run in runs:
            if run and all(map(self._waiting.__contains__, run)):
                self._build_for(run, None)
                if hooks := listener_of(run[0]):  # its messages go on counting the steps
                    controller = hooks.controller
                    controller.run_started(0, controller.components.model, first_number=ensemble.steps)

    def _build_for(self, run: list[Optimizer] | OptimizerSet, called: nn.Module | None) -> None:
        optimizers: list[Optimizer] = [run] if isinstance(run, OptimizerSet) else run
        stepped = run.members if isinstance(run, OptimizerSet) else run
        self._free_earlier_runs()
        with self._summary.noting_refusal(_title(None, optimizers)):
            self._build(optimizers, stepped, called)

    def _build(self, optimizers: list[Optimizer], stepped: list[Optimizer], called: nn.Module | None) -> None:
        """`stepped` is the same list as `optimizers`, unless it has the members of a set."""
        for optimizer in stepped:
            self._waiting.pop(optimizer, None)
            self._refused[optimizer] = _title(None, optimizers)
        models = find_models(optimizers, called)
        if self._needs_parallel_model() and not unsupported_set_up([*models, *optimizers]):
            models = list(filter(_is_parallel, models))
            ids = set().union(*map(parameter_ids, models))
            for alone in [optimizer for optimizer in optimizers if not trains(optimizer, ids)]:
                optimizers.remove(alone)
                self._refused[alone] = _title(None, [alone])
                self._summary.refuse(
                    self._refused[alone],
                    "it trains no DDP, FSDP or DeepSpeed model, so the ranks that share it are not known. "
                    "Give it a Guard with a process_group.",
                )
        if len(optimizers) > MAX_TOGETHER:
            raise ValueError(f"one model has over {MAX_TOGETHER} optimizers. Use the parameter groups of one.")
        if not optimizers:
            return
        may_be_gan = (len(optimizers) > 1 or stepped is not optimizers) and len(models) > 1
        options = divergence_default(loss_may_rise=may_be_gan or self._has_acted) | self._options
        model = by_name(models) if len(models) > 1 else next(iter(models), None)
        guard, controller = attach(model, optimizers, **options)
        leave_script_running(controller)
        controller.warnings.never_stepped.clear()  # the user has not chosen this optimizer, and the summary tells
        try:
            controller.components.refuse_join()
            controller.actions.prepare_step()
        except Exception:
            guard.close()
            raise
        self._built.update(hooks for hooks in _keys(self._all) if hooks.controller is controller)
        self._has_acted = False
        are_separable = len(models) > 1 and controller.components.ranks.size == 1 and stepped is optimizers
        if are_separable and controller.options.on_fault == "skip":
            controller.phases.on_rejection = Ensemble(controller.components, controller.state, self._to_divide.append)
        for optimizer in stepped:
            del self._refused[optimizer]
            if are_separable:
                weakref.finalize(optimizer, self._optimizer_freed, weakref.ref(controller)).atexit = False
        if called is not None:
            controller.passes.module_called(called)

    def _free_earlier_runs(self) -> None:
        """A model that holds its optimizer is in a cycle with the guard, which only a collection frees."""
        if self._all and (start := time.monotonic()) >= self._next_collection:
            gc.collect()
            self._next_collection = start + (time.monotonic() - start) / _COLLECTION_SHARE

    def _bypasses_ddp(self, optimizer: Optimizer) -> bool:
        return optimizer in self._called_unwrapped and any(
            trains(optimizer, parameter_ids(wrapper)) for wrapper in instances_of(DistributedDataParallel)
        )

    def _needs_parallel_model(self) -> bool:
        return has_several_ranks() and self._options.get("process_group") is None

    # The optimizers that are waiting.

    def _wait_for(self, optimizers: list[Optimizer]) -> None:
        origin = _Origin(threading.get_ident(), any(map(_has_trained, optimizers)))
        self._waiting.update(dict.fromkeys(optimizers, origin))
        self._unrelated.clear()
        self._update_recording()

    def _unguarded(self) -> list[Optimizer]:
        """Return those that wait, oldest first, and forget any that has a guard or is inside another optimizer."""
        built = [optimizer for optimizer in _keys(self._waiting) if hasattr(optimizer, "param_groups")]
        inside = {inner for outer in (*built, *_keys(self._refused)) for inner in inner_optimizers(outer)}
        for optimizer in built:
            if optimizer in inside or listener_of(optimizer):
                self._waiting.pop(optimizer, None)
        return [optimizer for optimizer in built if optimizer in self._waiting and optimizer.param_groups]

    def _together(self, in_use: Optimizer | None) -> list[Optimizer]:
        """Return the waiting optimizers that are taken to be one run with this one, or else the new ones."""
        waiting = self._alike(in_use)
        if len(waiting) <= MAX_TOGETHER:
            return waiting
        self._separate.update(waiting)
        return []

    def _alike(self, in_use: Optimizer | None) -> list[Optimizer]:
        known = in_use and self._waiting.get(in_use)
        origin = _Origin(threading.get_ident(), bool(known and known.has_trained))
        return [each for each in self._unguarded() if self._waiting.get(each) == origin and each not in self._separate]

    def _update_recording(self) -> None:
        records = bool(self._waiting) and self._options.get("record", True)
        if records and not self._unsubscribe:
            self._unsubscribe = recorder.subscribe(self).remove
        elif self._unsubscribe and not records:
            self._unsubscribe()
            self._unsubscribe = None

    def _controllers(self) -> dict[Hooks, StepController]:
        return {hooks: hooks.controller for hooks in _keys(self._all) if hooks.controller.components.optimizers}


def _told(event: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> Any:
    listeners = _PATCHES.listeners()
    return getattr(listeners[0], event)(original, *args, **kwargs) if listeners else original(*args, **kwargs)


_PATCHES: PatchGroup[Discovery] = PatchGroup(
    "discovery", **{event: around_eagerly(partial(_told, event)) for event in ("backward", "ddp_built", "join_built")}
)


def _keys(mapping: "weakref.WeakKeyDictionary[T, Any]") -> list[T]:
    """Unlike iterating, this is safe while another thread adds a key."""
    return [key for reference in mapping.keyrefs() if (key := reference()) is not None]


def _is_parallel(model: nn.Module) -> bool:
    return DataParallel(model).is_used


def _has_values(optimizer: Optimizer) -> bool:
    """Return False for a dry run, on meta or fake tensors."""
    parameters = parameters_of(optimizer)
    return not (parameters and all(parameter.is_meta or is_fake(parameter) for parameter in parameters))


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))


def _has_trained(optimizer: Optimizer) -> bool:
    """Adagrad has state from the start, with a step count of 0."""
    with suppress(AttributeError):  # its constructor may still be running
        steps = (state.get("step", 1) for state in optimizer.state.values() if isinstance(state, dict) and state)
        return any(steps) or _has_gradients(optimizer)
    return False


def _title(model: nn.Module | None, optimizers: list[Optimizer]) -> str:
    names = " and ".join(dict.fromkeys(type(optimizer).__name__ for optimizer in optimizers))
    models = model.children() if isinstance(model, (nn.ModuleDict, nn.ModuleList)) else [model]
    classes = ", ".join(class_name(each) for each in models if each is not None)
    return f"{classes} ({names})" if classes else names
