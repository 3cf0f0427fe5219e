"""The loss as a repeatable function of working copies of the parameters and inputs."""

import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from surefoot._compat.backward import copy_gradient_hooks, leaf_gradients
from surefoot._compat.cuda import has_cudnn_dropout, without_cudnn
from surefoot._compat.module_state import ModuleState, stop_power_iteration
from surefoot._gradients.targets import Direction, Target
from surefoot._replay.kernel_checks import arguments_checked
from surefoot._replay.sandbox import gradients_enabled
from surefoot._state.rng import RNGState
from surefoot._tensors.losses import LossFunction
from surefoot._tensors.trees import children, copy_batch, copy_leaf, rebuild
from surefoot._tensors.upcast import UpcastMode, upcast_dtype


class Problem(NamedTuple):
    """What is checked. `on_pass` is called before each forward pass."""

    model: nn.Module
    batch: Any
    loss_fn: LossFunction
    on_pass: Callable[[], None]


class Move(NamedTuple):
    """A way in which one target moves: from `origin`, by `unit` times the direction for a distance of one."""

    target: Target
    direction: Direction
    origin: torch.Tensor
    unit: float = 1.0


# What a model raises for values that it does not allow, such as a negative variance.
_REFUSALS = (ValueError, RuntimeError, AssertionError)


@contextmanager
def replicate(problem: Problem, upcast: torch.dtype | None) -> Iterator["Replica"]:
    """Lend the model copies of its state, in the given type, and give it back its own however this ends."""
    with ExitStack() as stack:
        # Even where only the loss is wanted: it may differentiate, and modules have other code for no_grad.
        stack.enter_context(gradients_enabled())
        stack.callback(RNGState.capture().restore)
        if has_cudnn_dropout(problem.model):  # its masks would differ from pass to pass
            stack.enter_context(without_cudnn())
        replica = Replica(problem, upcast)
        stack.callback(replica.rewind)
        for state in replica.states:
            stack.callback(state.restore)
        yield replica


class Replica:
    """Each pass starts from the same buffers, attributes, batch and RNG state.

    The user's tensors are only read. Changing their type in place would cut them off from
    DistributedDataParallel's hooks, and a backward pass through them would run an optimizer hooked to them.
    """

    def __init__(self, problem: Problem, upcast: torch.dtype | None) -> None:
        self.problem, self.upcast = problem, upcast
        self.states = [ModuleState(module) for module in problem.model.modules()]
        self.rng_state = RNGState.capture()
        self.targets: list[Target] = []
        #: The names of tensors that need gradients but cannot be moved entry by entry.
        self.unsupported: list[str] = []
        #: The loss, and its type, at the last `differentiate`.
        self.value, self.loss_dtype = 0.0, torch.float64
        self._copies: dict[int, torch.Tensor] = {}
        self._mode = UpcastMode(upcast, self._copies)
        #: Why some of the calls in the passes so far have a gradient that is not their derivative.
        self.inexact = self._mode.inexact
        for name, parameter in problem.model.named_parameters():
            self._adopt(name, parameter)
        copy_batch(problem.batch, self._adopt_input, "batch")
        self._owners = {_memory(t.source): t for t in self.targets if _fills_memory(t.source)}
        # A moved parameter may give values that a kernel rejects, which only on the CPU is an exception.
        self._checked = nullcontext if all(target.source.is_cpu for target in self.targets) else arguments_checked

    def loss(self) -> float:
        return self.forward().item()

    def loss_at(self, moves: Sequence[Move], distance: float) -> float:
        """Return the loss some distance away, or NaN if the model refuses the values there."""
        try:
            for target, (start, weights), origin, unit in moves:
                target.write(start, origin.add(weights, alpha=distance * unit))
            with suppress(*_REFUSALS):
                return self.loss()
        finally:
            for move in moves:
                move.target.write(move.direction.start, move.origin)
        self.loss()  # raises if the move was not the reason
        return math.nan

    def perturb(self, distance: float, generator: torch.Generator) -> None:
        """Move every target at random, in units of its scale, and differentiate there if the model allows it."""
        for target in self.targets:
            values, (_, weights) = target.read(0, target.size), target.random_direction(generator)
            target.write(0, values.add_(weights, alpha=distance * target.scale))
        try:
            self.differentiate()
        except _REFUSALS:
            self.value = math.nan

    def differentiate(self) -> None:
        """Run a forward and a backward pass, and record the loss and each target's gradient."""
        loss = self.forward()
        gradients = self.backward(loss)
        self.value, self.loss_dtype = loss.item(), loss.dtype
        padding = self._padding_rows()
        for target in self.targets:
            if id(target.working) in padding:
                target.exempt_row(padding[id(target.working)])
            # A custom function that got the parameter from a closure sends its gradient to the original.
            shares = (gradients.get(id(target.working)), gradients.get(id(target.source)), target.working.grad)
            dense = [share.to_dense().to(target.working.dtype) for share in shares if share is not None]
            target.set_gradient(sum(dense[1:], dense[0]) if dense else None)
            target.working.grad = None

    def rewind(self) -> None:
        self._mode.rewind_generators()
        self.rng_state.restore()

    def reset_modules(self) -> None:
        """Give each module the working parameters, and new copies of the rest of its state."""
        copies: dict[int, torch.Tensor] = {}  # a buffer that two modules share stays shared

        def copy_once(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = self._copy_state(tensor)
            return copies[id(tensor)]

        for state in self.states:
            state.lend(lambda value: _copy_attribute(value, copy_once))
            _make_gradient_exact(state.module)

    def forward(self, watch: Callable[[], AbstractContextManager[None]] = nullcontext) -> torch.Tensor:
        """Reset everything that a pass may have changed, and return the loss, computed within `watch()`."""
        self.problem.on_pass()
        self.reset_modules()
        batch = copy_batch(self.problem.batch, lambda _, tensor: self._copy(tensor))
        self.rewind()
        torch.clear_autocast_cache()
        with self._checked(), self._mode.applied(), watch():
            loss = self.problem.loss_fn(self.problem.model, batch)
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"loss_fn must return the loss as a tensor, but it returned {type(loss).__name__}.")
        if loss.numel() != 1 or not loss.is_floating_point():
            raise ValueError(
                f"loss_fn must return one real number, but it returned a {loss.dtype} tensor of shape "
                f"{tuple(loss.shape)}. Reduce it, with .mean() for instance."
            )
        return loss

    def backward(self, loss: torch.Tensor) -> dict[int, torch.Tensor]:
        """Return the gradients of the graph's leaves, by their ids."""
        return leaf_gradients(loss, self._mode.applied()) if loss.requires_grad else {}

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._copies:
            return self._copies[id(tensor)]
        copy = tensor.detach().to(upcast_dtype(tensor.dtype, self.upcast), copy=True)
        return copy.requires_grad_(tensor.requires_grad)

    def _copy_state(self, tensor: torch.Tensor) -> torch.Tensor:
        """A kept view of a parameter, such as `self.weight.detach()`, has to move when the parameter does."""
        owner = None if id(tensor) in self._copies else self._owners.get(_memory(tensor))
        if owner is None:
            return self._copy(tensor)
        base = owner.working if tensor.requires_grad else owner.working.detach()
        return base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _adopt_input(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.requires_grad and id(tensor) not in self._copies:
            self._adopt(name, tensor)

    def _adopt(self, name: str, tensor: torch.Tensor) -> None:
        working = self._copy(tensor)
        if working.is_sparse:
            working = working.detach().coalesce().requires_grad_(tensor.requires_grad)
        if isinstance(tensor, nn.Parameter):
            working = nn.Parameter(working.detach(), tensor.requires_grad)
        vars(working).update(vars(tensor))
        self._copies[id(tensor)] = working
        if not tensor.requires_grad or not tensor.numel():
            return
        copy_gradient_hooks(tensor, working)
        if working.layout in (torch.strided, torch.sparse_coo) and not working.is_nested:
            self.targets.append(Target(name, tensor, working))
        else:
            self.unsupported.append(name)

    def _padding_rows(self) -> dict[int, int]:
        """Return the padding row of each table, by its id: also of a subclass with a kernel of its own."""
        tables = (module for module in self.problem.model.modules() if isinstance(module, nn.Embedding))
        rows = {id(table.weight): table.padding_idx for table in tables if table.padding_idx is not None}
        return rows | self._mode.padding


def _copy_attribute(value: Any, copy_tensor: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Copy a module's attribute, looking only into plain containers: other objects may be a whole trainer."""
    if type(value) in (list, tuple, dict, OrderedDict, defaultdict, deque):
        return rebuild(value, [(key, _copy_attribute(child, copy_tensor)) for key, child in children(value) or ()])
    return copy_tensor(value) if isinstance(value, torch.Tensor) else copy_leaf(value)


def _memory(tensor: torch.Tensor) -> tuple[int, torch.dtype] | None:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (tensor.untyped_storage().data_ptr(), tensor.dtype) if plain else None


def _fills_memory(tensor: torch.Tensor) -> bool:
    return _memory(tensor) is not None and tensor.nbytes == tensor.untyped_storage().nbytes()


def _make_gradient_exact(module: nn.Module) -> None:
    """Switch off the options with which torch.nn departs from the derivative on purpose."""
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        module.max_norm, module.scale_grad_by_freq = None, False
    stop_power_iteration(module)
