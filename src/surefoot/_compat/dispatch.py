"""Seeing each operation that torch runs, in the forward pass and the backward pass alike."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from surefoot._compat.cuda import rng_state_kept
from surefoot._compat.hooks import other_threads_may_draw
from surefoot._compat.subclasses import dispatches_itself, inner_tensors

_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "fsdp", "symm_mem")
# By a part of their names, the kernels that write to arguments without declaring it.
_UNDECLARED_WRITES = {"batch_norm": ("running_mean", "running_var"), "_rnn": ("dropout_state",)}
_BLIND = {"copy", "fill", "zero", "bernoulli", "normal", "uniform", "exponential", "random", "set", "resize"}


@dataclass(frozen=True)
class Operator:
    """What an operation's schema says of it."""

    #: Without namespace, overload or the mark of an in-place variant: "div" for aten.div_.Tensor.
    name: str
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    #: The arguments whose values are never read.
    unread: tuple[str, ...] = ()
    is_view: bool = False
    is_pointwise: bool = False
    is_collective: bool = False
    is_random: bool = False
    #: Whether it is torch's own, so that running it has no effect but on its arguments and the global generators.
    is_builtin: bool = False


@cache
def _describe(function: Any) -> Operator:
    if not isinstance(function, torch._ops.OpOverload):
        return Operator(function.name())
    schema = function._schema
    name = schema.name.partition("::")[2].removesuffix("_")
    arguments = tuple(argument.name for argument in schema.arguments)
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    unread = [argument.name for argument in schema.arguments if argument.is_out]
    for part, states in _UNDECLARED_WRITES.items():
        if part in name and "backward" not in name:
            written += [state for state in states if state in set(arguments) - set(written)]
    if (written and name in _BLIND) or name.endswith("_like") or name.startswith(("new_", "lift_fresh")):
        unread.append("self")
    reshapes = name == "_unsafe_view" or torch.Tag.inplace_view in function.tags
    return Operator(
        name,
        arguments,
        tuple(written),
        tuple(unread),
        is_view=(function.is_view or reshapes) and name != "lift_fresh",
        is_pointwise=torch.Tag.pointwise in function.tags or name in ("_to_copy", "copy", "masked_fill"),
        is_collective=function.namespace.startswith(_COLLECTIVE_NAMESPACES),
        is_random=torch.Tag.nondeterministic_seeded in function.tags,
        is_builtin=function.namespace == "aten",
    )


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in an operation's argument or result."""
    if isinstance(value, Tensor):
        return [value]
    return [t for item in value for t in tensors_in(item)] if isinstance(value, (list, tuple)) else []


def _changed(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_changed(item, change) for item in value]
    return change(value) if isinstance(value, Tensor) else value


class Call:
    """One operation with its arguments, which `named` holds by their names in its schema."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self.op = _describe(function)
        names = self.op.arguments or map(str, range(len(args)))
        self.named: dict[str, Any] = dict(zip(names, args, strict=False)) | kwargs

    def run(self) -> Any:
        """Run the operation as it was called."""
        return self._function(*self._args, **self._kwargs)

    def inputs(self) -> list[Tensor]:
        """Return the tensors that it reads."""
        return tensors_in([value for name, value in self.named.items() if name not in self.op.unread])

    def written(self) -> list[Tensor]:
        """Return the arguments that it changes in place."""
        if not self.op.written or self.named.get("training") is False:
            return []
        return tensors_in([self.named.get(name) for name in self.op.written])

    def outputs(self, result: Any) -> list[Tensor]:
        """Return the tensors that it returned or changed, each once."""
        return list({id(t): t for t in tensors_in(result) + self.written()}.values())

    def replace(self, change: Callable[[Tensor], Tensor]) -> "Call":
        """Return the same call with `change` applied to each tensor."""
        kwargs = {name: _changed(value, change) for name, value in self._kwargs.items()}
        return Call(self._function, tuple(_changed(self._args, change)), kwargs)

    def with_generator(self, generator: torch.Generator) -> "Call":
        """Return the same call, drawing from this generator of the CPU if it would draw from the global one."""
        tensors, packet = tensors_in(list(self.named.values())), self._function.overloadpacket
        device = self.named.get("device") or (tensors[0].device if tensors else generator.device)
        if device.type == "cpu" and self.named.get("generator") is None:
            for overload in (self._function, *(getattr(packet, name) for name in packet.overloads())):
                if set(_describe(overload).arguments) == {*self.op.arguments, "generator"}:
                    return Call(overload, (), self.named | {"generator": generator})
        return self

    def ranks(self) -> tuple[int, ...]:
        """Return the ranks that it communicates with, this one included. Most operations have none."""
        group = self.named.get("process_group", self.named.get("group_name")) if self.op.is_collective else None
        if isinstance(group, str):
            group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type, attr-defined]
        elif isinstance(group, torch.ScriptObject):
            group = dist.ProcessGroup.unbox(group)
        return () if group is None else tuple(dist.get_process_group_ranks(group))

    @property
    def is_repeatable(self) -> bool:
        """Whether `rerun` can run it without a trace."""
        is_shared = self.op.is_random and (self.named.get("generator") is not None or other_threads_may_draw())
        return self.op.is_builtin and not is_shared

    def rerun(self) -> list[Tensor]:
        """Return the outputs of a run that changes neither the arguments nor the random generators."""
        copies = {id(tensor): tensor.clone() for tensor in self.written()}
        twin = self.replace(lambda tensor: copies.get(id(tensor), tensor))
        devices = {tensor.device for tensor in tensors_in(list(self.named.values())) if not tensor.is_cpu}
        with rng_state_kept(devices) if self.op.is_random else nullcontext():
            return twin.outputs(twin.run())


def OpDispatchMode(handle: Callable[[Call], Any]) -> AbstractContextManager[Any]:
    """Return a context that hands each operation on plain tensors to `handle`, which runs it."""
    return _mode_class()(handle)


@cache
def _mode_class() -> Any:
    from torch._subclasses import FakeTensor
    from torch.utils import _python_dispatch as modes

    class Mode(modes.TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, handle: Callable[[Call], Any]) -> None:
            super().__init__()
            self._handle = handle

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if any(issubclass(kind, FakeTensor) for kind in types):
                return func(*args, **(kwargs or {}))
            if types and isinstance(func, torch._ops.OpOverload) and any(map(dispatches_itself, types)):
                # A DTensor, say, then breaks the operation into local ones and collectives, which come back here.
                return NotImplemented
            with torch._C.DisableTorchFunction():
                return self._handle(Call(func, args, kwargs or {}))

        # The base class also saves and restores global flags, which two threads at once would leave set.
        def __enter__(self) -> None:
            modes._push_mode(self)

        def __exit__(self, *exception: Any) -> None:
            modes._pop_mode()

    return Mode


def probe() -> None:
    """Use the private API of this module, so that a change in it raises."""
    tensor = torch.empty(1, device="cpu")
    _describe.__wrapped__(torch.ops.aten.add_.Tensor)
    with OpDispatchMode(Call.run):
        tensor.zero_()
    _ = is_dense(tensor), tensor._values


def dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the plain, strided tensors that hold a tensor's values on this rank."""
    if dispatches_itself(type(tensor)):
        for inner in inner_tensors(tensor):
            yield from dense_parts(inner)
    elif tensor.is_sparse:
        yield tensor._values()
    elif is_dense(tensor):
        yield tensor
    elif tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        yield tensor.values()


def is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor is an ordinary strided window on memory of its own."""
    if torch.nn.parameter.is_lazy(tensor):
        return False
    unusual = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor()
    if tensor.layout is not torch.strided or unusual or dispatches_itself(type(tensor)):
        return False
    # FSDP frees the memory of gathered parameters and keeps their shapes, so reading one would crash the process.
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0
