"""The functions of torch that are replaced while the recorder has a listener.

Each replacement passes the call straight on while dynamo traces it, and in compiled code it calls nothing else,
since dynamo would try to compile that.
"""

import sys
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader

from surefoot._compat import interception
from surefoot._compat.interception import Target
from surefoot._recording import checks
from surefoot._recording.calls import Kind
from surefoot._recording.thread import Outermost

Function = Callable[..., Any]


class Patches:
    """Installs the replacements. `local.thread` is the calling thread's state; `uninstall` is retried if it is due."""

    def __init__(self, local: Any, uninstall: Callable[[], None]) -> None:
        self._local, self._uninstall = local, uninstall
        self._replaced: list[tuple[Target, Any, Any]] = []
        call = self._replace((nn.Module, "__call__"), self._module_call)
        self._set(interception.plain_module_call(), call)
        self._replace(interception.compiler_switch(), self._compiler_switch)
        target, native = interception.function_apply()
        self._set(target, classmethod(self._function_apply(native)))
        for target in interception.transforms():
            self._replace(target, self._opaque)
        # Attention layers ask this, and leave their fast path if any mode is on.
        asks = self._replace((torch.overrides, "has_torch_function"), self._unrecorded)
        interception.script_as(asks, "aten::has_torch_function")
        self._replace((Tensor, "backward"), self._unrecorded)
        self._replace((torch.utils, "swap_tensors"), self._swap)
        # Workers are forked in `__iter__`, so they stay paused for good.
        loading = (DataLoader, "__iter__"), interception.loader_fetch()
        for target in (*loading, (torch.optim.Optimizer, "zero_grad"), (nn.Module, "zero_grad")):
            self._replace(target, partial(self._unrecorded, starts_step=True))
        for target, check in [
            (interception.cross_entropy_kernel(), checks.binary_cross_entropy),
            ((torch, "multinomial"), checks.multinomial),
        ]:
            interception.script_as(self._replace(target, partial(self._checked, check)), f"aten::{target[1]}")
        self._replace((Tensor, "multinomial"), partial(self._checked, checks.multinomial))
        self._replace((torch.distributions.Distribution, "__init__"), partial(self._checked, checks.distribution))
        self._replace(interception.sample_check(), partial(self._checked, checks.sample))

    def _replace(self, target: Target, make: Callable[[Function], Function]) -> Function:
        original = getattr(*target)
        replacement = wraps(original)(make(original))
        interception.never_compile(replacement)
        self._set(target, replacement)
        return replacement

    def _set(self, target: Target, replacement: Any) -> None:
        self._replaced.append((target, vars(target[0]).get(target[1]), replacement))
        setattr(*target, replacement)

    def remove(self) -> None:
        """Put the originals back. One that someone else has wrapped since stays, and passes every call on."""
        for (owner, name), original, replacement in self._replaced:
            if id(vars(owner).get(name)) != id(replacement):
                continue
            interception.forget_script(replacement)
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def _module_call(self, original: Function) -> Function:
        local, uninstall = self._local, self._uninstall

        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if (
                is_dynamo_compiling()
                or (thread := local.thread) is None
                or thread.is_in_module
                or thread.compiled_frame
            ):
                return original(module, *args, **kwargs)
            if thread.is_watching():
                return thread.run_module(partial(original, module), module, args, kwargs)
            if thread.is_mode_on and not thread.is_active:
                uninstall()
            return original(module, *args, **kwargs)

        return __call__

    def _function_apply(self, native: Any) -> Function:
        local = self._local

        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            run = native.__get__(None, cls)
            if (thread := local.thread) is None or thread.outermost or not thread.is_watching():
                return run(*args, **kwargs)
            return thread.run(run, Outermost(cls.apply, Kind.OPAQUE, args, kwargs))

        interception.never_compile(apply)
        return apply

    def _opaque(self, original: Function) -> Function:
        local = self._local

        def opaque(*args: Any, **kwargs: Any) -> Any:
            if (
                is_dynamo_compiling()
                or (thread := local.thread) is None
                or thread.outermost
                or not thread.is_watching()
            ):
                return original(*args, **kwargs)
            return thread.run(original, Outermost(original, Kind.OPAQUE, args, kwargs))

        return opaque

    def _unrecorded(self, original: Function, *, starts_step: bool = False) -> Function:
        local = self._local

        def unrecorded(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (thread := local.thread) is None or thread.compiled_frame:
                return original(*args, **kwargs)
            with thread:
                if starts_step:
                    thread.wake()
                return original(*args, **kwargs)

        return unrecorded

    def _swap(self, original: Function) -> Function:
        """`Module.to` and `load_state_dict` may swap tensors, which torch refuses if one has a weak reference."""
        local = self._local

        def swap(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (thread := local.thread) is None:
                return original(*args, **kwargs)
            with thread:
                if any(map(weakref.getweakrefcount, (*args, *kwargs.values()))):
                    thread.tape.clear()
                return original(*args, **kwargs)

        return swap

    def _checked(self, check: Function, original: Function) -> Function:
        local = self._local

        def checked(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (thread := local.thread) is None or thread.compiled_frame:
                return original(*args, **kwargs)
            if not thread.is_watching():
                return original(*args, **kwargs)
            if thread.outermost:
                return check(thread, original, *args, **kwargs)
            call = Outermost(original, Kind.COMPUTE, args, kwargs)
            return thread.run(partial(check, thread, original), call, check is checks.multinomial)

        return checked

    def _compiler_switch(self, original: Function) -> Function:
        """Make a compiled function one call, with the mode off: dynamo would guard on it, and recompile."""
        local = self._local

        def switch(callback: Any) -> Any:
            if (thread := local.thread) is None:
                return original(callback)
            if thread.compiled_frame is None:
                if callback is not None and thread.is_active:
                    thread.enter_compiled(sys._getframe(1))
                return original(callback)
            previous = original(callback)
            if thread.compiled_frame is sys._getframe(1):
                thread.leave_compiled()
            return previous

        return switch
