"""Wraps the parts of torch that have no hooks: the backward pass, `GradScaler`, the schedulers and CUDA graphs.

That is how a guard finds the loss, the scaler and the schedulers by itself. The wrappers are shared by all guards,
and are removed when the last one has been closed or collected.
"""

import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from surefoot._compat.attributes import tensor_versions
from surefoot._compat.backward_end import in_backward_pass
from surefoot._compat.compiler import around_eagerly, eagerly
from surefoot._compat.cuda import is_capturing
from surefoot._dropping import LivePass
from surefoot._guard.controller import StepController
from surefoot._patching import Installer, PatchGroup, around, own_calls, wrap
from surefoot._recording import recorder
from surefoot._recording.thread import local
from surefoot._step import REJECTED


class Listener(Protocol):
    controller: StepController

    def outer(self, optimizer: Any) -> Optimizer | None: ...
    def close(self) -> None: ...
    def give_up(self) -> None: ...
    def scaler_step(self, step: Callable[[], Any], scaler: GradScaler, optimizer: Optimizer) -> Any: ...
    def holds(self, scheduler: LRScheduler, metric: Any) -> bool: ...


class _Thread(threading.local):
    #: The losses that a scaler has multiplied since the last backward pass, each with its result and the function.
    scaled: tuple[tuple[Tensor, Tensor, Callable[[Tensor], Tensor]], ...] = ()
    #: What `clip_grad_norm_` has just computed, and from how many tensors.
    l2_norm: Tensor | None = None
    tensors_in_norm = 0


_MAX_SCALED_LOSSES = 8
_thread, _components = _Thread(), attrgetter("controller.components")


def add(listener: Listener) -> Callable[[], object]:
    """Hold a listener weakly, and return what removes it."""
    _thread.scaled = ()  # an earlier run may have scaled a loss and gone no further
    return PATCHES.subscribe(listener)


def listener_of(optimizer: object) -> Listener | None:
    """Return the hooks of the guard that has this optimizer, if one does."""
    for listener in PATCHES.listeners():
        if listener.outer(optimizer) is not None:
            return listener
    return None


def _backward(backward: Callable[..., None], tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    if own_calls.depth or in_backward_pass():
        return backward(tensors, grad_tensors, *args, **kwargs)
    if not ((thread := local.thread) and thread.pauses):  # `Tensor.backward` has paused it
        with recorder.paused():
            return _backward(backward, tensors, grad_tensors, *args, **kwargs)
    if thread.runs_other_model or is_capturing():
        _thread.scaled = ()
        backward(tensors, grad_tensors, *args, **kwargs)
        return thread.backward_ended(is_ours=False)
    root = tensors[0] if isinstance(tensors, (list, tuple)) and len(tensors) == 1 else tensors
    root = root if isinstance(root, Tensor) else None
    scaled, _thread.scaled = _thread.scaled, ()
    loss = root if root is not None and grad_tensors is None and root.numel() == 1 else None
    scale = None
    if scaled:
        scale = next((function for _, result, function in scaled if result is root), None)
        parts = [part for part, result, _ in scaled if result is root] or [part for part, _, _ in scaled]
        loss = parts[0] if len(parts) == 1 else torch.stack([part.detach().float().sum() for part in parts]).sum()
    listeners, running, is_ours, live = PATCHES.listeners(), [], False, None
    sets = []
    try:
        for listener in listeners:
            if (members := listener.controller.members) and listener.controller.phases.thread == threading.get_ident():
                sets.append(members)
                members.backward_starting()
        # A pass can be run again if it starts from one loss.
        if (
            root is not None
            and loss is not None
            and grad_tensors is None
            and root.requires_grad
            and (scale or not scaled)
        ):
            for listener in listeners:
                if (phases := listener.controller.phases).drops and phases.thread == threading.get_ident():
                    live = live or _live_pass(backward, root, loss, scale, args, kwargs, listeners)
                    phases.drops.before_backward(phases.step, live)
                    tensors = root = live.root
        for listener in listeners:
            if started := listener.controller.passes.backward_starting(root, is_scaled=bool(scaled)):
                running.append((listener.controller, started))
        backward(tensors, grad_tensors, *args, **kwargs)
        if live:
            with live.until_done:
                for controller, _ in running:
                    if drops := controller.phases.drops:
                        drops.after_backward(controller.phases.step)
        for controller, started in running:
            if controller.passes.backward_ended(started, loss, live):
                is_ours = True
                if controller.members:
                    controller.members.has_latest_pass = True
    except BaseException as error:
        for controller, _ in running:
            controller.errors.raised(error, recorder.capture(loss))
        raise
    finally:
        if live:
            live.until_done.close()
        for _, started in running:
            if started.hook:
                started.hook.__exit__(None, None, None)
        for members in sets:
            members.is_in_pass = False
    thread.backward_ended(is_ours=is_ours)
    for members in sets:
        members.backward_ended()
    return None


def _live_pass(
    backward: Callable[..., None],
    root: Tensor,
    loss: Tensor,
    scale: Callable[[Tensor], Tensor] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    listeners: list[Listener],
) -> LivePass:
    keeps_graph = any(each is not None and each is not False for each in (*args, *kwargs.values()))
    shape, runs = recorder.paused().tape.input_shape, list(map(_components, listeners))
    return LivePass(root, loss, scale, lambda root: backward(root, None, *args, **kwargs), keeps_graph, shape, runs)


def _total_norm(
    total_norm: Callable[..., Tensor], tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Tensor:
    if not torch.compiler.is_compiling() and (thread := local.thread) and thread.is_mode_on and not thread.pauses:
        with thread:  # it would keep a copy of each gradient
            return _total_norm(total_norm, tensors, norm_type, *args, **kwargs)
    try:
        norm = total_norm(tensors, norm_type, *args, **kwargs)
    except RuntimeError as error:
        # `error_if_nonfinite`, which is Fabric's default, must not end a run whose guard will skip the step.
        if "non-finite" not in str(error) or not any(
            each.controller.errors.clipping_failed(error, tensors) for each in PATCHES.listeners()
        ):
            raise
        norm = total_norm(tensors, norm_type)
    if not torch.compiler.is_compiling():
        _thread.l2_norm = norm if norm_type == 2 else None
        _thread.tensors_in_norm = len(tensors) if isinstance(tensors, list) else 0
    return norm


def _clip(
    clip: Callable[..., None], parameters: Any, max_norm: Any, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """A loop that clips by norm is spared a read of its gradients, and a second if it then leaves them alone."""
    if torch.compiler.is_compiling() or own_calls.depth or _thread.l2_norm is None:
        return clip(parameters, max_norm, total_norm, foreach)
    is_same = _thread.l2_norm is total_norm
    _thread.l2_norm, clipped, thread, waiting = None, None, local.thread or recorder.paused(), []
    # Accelerate computes the norm, and then clips by a copy of it.
    if not (is_same or (isinstance(parameters, list) and len(parameters) == _thread.tensors_in_norm)):
        return clip(parameters, max_norm, total_norm, foreach)
    for listener in PATCHES.listeners():
        if (phases := listener.controller.phases).step.gradients is not None:
            waiting.append(phases)
    if not (waiting or thread.is_mode_on):  # another model's
        return clip(parameters, max_norm, total_norm, foreach)
    with thread:
        if not isinstance(parameters, (list, Tensor)):
            parameters = list(parameters)
        for phases in waiting:
            if is_same:
                clipped = phases.pre_clip.take_norm(parameters, total_norm, max_norm) or clipped
            elif phases.pre_clip.waiting:
                phases.pre_clip.catch_up()
            if phases.drops:
                phases.step.micro_batches[-1].clippings += ((parameters, max_norm, total_norm, foreach),)
        clip(parameters, max_norm, total_norm, foreach)
        if clipped:
            clipped.versions.extend(tensor_versions(clipped.gradients))
        thread.clipped = clipped if thread.pauses == 1 and thread.is_active else None
    return None


def _scale(scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
    return note_scaled_loss(partial(scale, scaler), outputs) if scaler.is_enabled() else scale(scaler, outputs)


def note_scaled_loss(scale: Callable[[Any], Any], outputs: Any) -> Any:
    """Return `scale(outputs)`, and remember the loss behind it for the next backward pass."""
    if own_calls.depth or is_capturing():
        return scale(outputs)
    with own_calls:  # a subclass may call its parent
        result = scale(outputs)
    if isinstance(outputs, Tensor) and outputs.numel() == 1 and outputs.requires_grad:
        _thread.scaled = (*_thread.scaled[-_MAX_SCALED_LOSSES:], (outputs, result, scale))
    return result


def _scaler_step(step: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if not scaler.is_enabled() or not (listener := listener_of(optimizer)):
        return step(scaler, optimizer, *args, **kwargs)
    return listener.scaler_step(lambda: step(scaler, optimizer, *args, **kwargs), scaler, optimizer)


def _scaler_update(update: Callable[..., None], scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
    with recorder.paused():
        update(scaler, *args, **kwargs)
        for listener in PATCHES.listeners():
            phases = listener.controller.phases
            if phases.components.scaler is scaler and phases.step.phase is REJECTED and not is_capturing():
                phases.backup.restore_scaler()


def _scheduler_step(step: Callable[..., None], scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
    # A scheduler's constructor steps it once.
    if own_calls.depth or getattr(scheduler, "last_epoch", -1) < 0:
        return step(scheduler, *args, **kwargs)
    listener = listener_of(getattr(scheduler, "optimizer", None))
    if not (listener and listener.holds(scheduler, args[0] if args else kwargs.get("metrics"))):
        with own_calls:  # one scheduler may step others
            step(scheduler, *args, **kwargs)
    return None


def _launch_graph(launch: Callable[..., None], graph: object) -> None:
    """The graphs that torch launches, for compiled code or a graphed module, are parts of passes that are seen."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    if own_calls.depth or next(name for name in callers if not name.startswith("surefoot.")).startswith("torch."):
        return launch(graph)
    started = [(listener, listener.controller.graphs.starting(graph)) for listener in PATCHES.listeners()]
    launch(graph)
    with recorder.paused():
        for listener, has_updated in started:
            if has_updated():
                listener.give_up()
    return None


def _in_subclasses(handler: Callable[..., Any]) -> Installer:
    """A subclass may override a method without calling its parent's."""

    def install(base: type, name: str) -> Callable[[], None]:
        kinds, undo = [base], ExitStack()
        for kind in kinds:
            kinds += list(set(kind.__subclasses__()).difference(kinds))
            if name in vars(kind):
                undo.callback(wrap(kind, name, eagerly(handler)))
        return undo.close

    return install


PATCHES: PatchGroup[Listener] = PatchGroup(
    "guard",
    backward=around_eagerly(_backward),
    total_norm=around(_total_norm),
    clip=around(_clip),
    launch_graph=around_eagerly(_launch_graph),
    scale=_in_subclasses(_scale),
    scaler_step=_in_subclasses(_scaler_step),
    scaler_update=_in_subclasses(_scaler_update),
    scheduler_step=_in_subclasses(_scheduler_step),
)
