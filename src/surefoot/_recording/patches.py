"""What the recorder puts in place of torch's functions.

Each replacement passes the call straight on while dynamo traces it, and in compiled code it calls nothing else,
since dynamo would try to compile that.
"""

import sys
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from surefoot._compat import compiler, interception
from surefoot._compat.backward_end import is_recomputing
from surefoot._compat.cuda import is_capturing
from surefoot._patching import Installer, PatchGroup, ignore, own_calls
from surefoot._recording import checks
from surefoot._recording.calls import Kind
from surefoot._recording.tape import Outermost
from surefoot._recording.thread import local, module_call

Function = Callable[..., Any]


def _set(owner: Any, name: str, replacement: Any) -> Callable[[], None]:
    """A replacement that someone else has wrapped since is left in place, and passes every call on."""
    earlier = vars(owner).get(name)
    setattr(owner, name, replacement)

    def undo() -> None:
        if vars(owner).get(name) is replacement:
            interception.forget_script(replacement)
            delattr(owner, name) if earlier is None else setattr(owner, name, earlier)

    return undo


def _replacing(make: Callable[[Function], Function], *, is_operator: bool = False) -> Installer:
    def install(owner: Any, name: str) -> Callable[[], None]:
        original = getattr(owner, name)
        replacement = wraps(original)(make(original))
        compiler.never_compile(replacement)
        if is_operator:
            interception.script_as(replacement, f"aten::{name}")
        return _set(owner, name, replacement)

    return install


def _module_call(original: Function) -> Function:
    def __call__(module: nn.Module, /, *args: Any, _original: Function = original, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (thread := local.thread) is None or thread.is_in_module or thread.compiled_frame:
            return _original(module, *args, **kwargs)
        return thread.run_module(_original, module, args, kwargs)

    module_call.follow(__call__, original)
    return __call__


def _function_apply(owner: Any, name: str) -> Callable[[], None]:
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        run = native.__get__(None, cls)
        if (thread := local.thread) is None or thread.outermost or not thread.is_watching():
            return run(*args, **kwargs)
        return thread.run(run, Outermost(cls.apply, Kind.OPAQUE, args, kwargs))

    compiler.never_compile(apply)
    return _set(owner, name, classmethod(apply)) if (native := interception.native_apply(owner)) else ignore


def _opaque(original: Function) -> Function:
    def opaque(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (thread := local.thread) is None or thread.outermost or not thread.is_watching():
            return original(*args, **kwargs)
        return thread.run(original, Outermost(original, Kind.OPAQUE, args, kwargs))

    return opaque


def _unrecorded(original: Function, *, starts_step: bool = False) -> Function:
    def unrecorded(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (thread := local.thread) is None or thread.compiled_frame:
            return original(*args, **kwargs)
        if starts_step and (thread.is_idle or thread.overflows):
            thread.wake()
        with thread:  # a loader forks its workers in `__iter__`, so they stay paused for good
            return original(*args, **kwargs)

    return unrecorded


def _swap(original: Function) -> Function:
    """`Module.to` and `load_state_dict` may swap tensors, which torch refuses if one has a weak reference."""

    def swap(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (thread := local.thread) is None:
            return original(*args, **kwargs)
        with thread:
            if any(map(weakref.getweakrefcount, (*args, *kwargs.values()))):
                thread.tape.clear()
            return original(*args, **kwargs)

    return swap


def _checked(check: Function, original: Function) -> Function:
    def checked(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or ((thread := local.thread) is not None and thread.compiled_frame):
            return original(*args, **kwargs)
        if thread is None or not thread.is_watching():
            is_screened = is_recomputing() and not (own_calls.depth or is_capturing())
            is_screened |= own_calls.screens and check in (checks.binary_cross_entropy, checks.multinomial)
            return check(None, original, *args, **kwargs) if is_screened else original(*args, **kwargs)
        if thread.outermost:
            return check(thread, original, *args, **kwargs)
        call = Outermost(original, Kind.COMPUTE, args, kwargs, is_random=check is checks.multinomial)
        return thread.run(partial(check, thread, original), call)

    return checked


def _compiler_switch(original: Function) -> Function:
    """Make a compiled function one call, with the mode off: dynamo would guard on it, and recompile."""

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


PATCHES: PatchGroup[Any] = PatchGroup(
    "recording",
    module_call=_replacing(_module_call),
    # Dynamo trusts this one to do nothing but call `forward` and the hooks.
    trusted_module_call=lambda owner, name: _set(owner, name, nn.Module.__call__),
    compiler_switch=_replacing(_compiler_switch),
    function_apply=_function_apply,
    opaque=_replacing(_opaque),
    unrecorded=_replacing(_unrecorded),
    # Attention layers ask this, and leave their fast path if any mode is on.
    unrecorded_operator=_replacing(_unrecorded, is_operator=True),
    before_step=_replacing(partial(_unrecorded, starts_step=True)),
    swap=_replacing(_swap),
    binary_cross_entropy=_replacing(partial(_checked, checks.binary_cross_entropy), is_operator=True),
    multinomial=_replacing(partial(_checked, checks.multinomial), is_operator=True),
    distribution=_replacing(partial(_checked, checks.distribution)),
    sample=_replacing(partial(_checked, checks.sample)),
)
