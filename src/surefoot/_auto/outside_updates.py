"""Finds weights that follow their gradients although no torch.optim optimizer steps, so that no guard sees it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot._auto.models import class_name, holders_of, parameter_ids
from surefoot._compat import engine
from surefoot._compat.backward_end import in_backward_pass
from surefoot._compat.cuda import is_capturing
from surefoot._compat.graph import leaves_of
from surefoot._compat.heap import instances_of
from surefoot._failures import ignoring_failures
from surefoot._state.modules import parameters_in
from surefoot._state.optimizer import updated_parameters
from surefoot._tensors.layouts import PLAIN_TYPES

_UPDATES_OF_PROOF = 4
_TENSORS_FOLLOWED, _VALUES_FOLLOWED = 8, 64
# Of the values that have changed, this share more went one way along their gradient than the other.
_AGREEMENT = 0.2


@dataclass
class _Pass:
    """A few values of some of the tensors that a backward pass has reached, and of their gradients."""

    #: torch refuses to swap a tensor that has a weak reference.
    ids: list[int]
    shapes: list[torch.Size]
    values: list[Tensor]
    gradients: list[Tensor | None]


class OutsideUpdates:
    """Compares each backward pass with the one before. That syncs, so it is given none once an optimizer steps."""

    def __init__(self) -> None:
        self._latest: _Pass | None = None
        #: Updates that went down their gradient count upwards, and those that went up count downwards.
        self._updates = 0
        self._is_in_place = True

    @property
    def ids(self) -> list[int]:
        """Those of the tensors that the latest pass has reached."""
        return self._latest.ids if self._latest else []

    def leaves(self) -> list[Tensor]:
        """Return those tensors, as far as they still have their gradients."""
        with engine.unobserved():
            ids = set(self.ids)
            found = {id(each): each for each in instances_of(Tensor) if id(each) in ids}
            return [
                each for each in map(found.get, self.ids) if each is not None and each.is_leaf and each.grad is not None
            ]

    @property
    def are_proven(self) -> bool:
        return abs(self._updates) >= _UPDATES_OF_PROOF

    def watch(self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of a call of autograd's engine."""
        if in_backward_pass() or is_capturing():
            return run(*args, **kwargs)
        tensors, inputs, now = None, None, None
        with ignoring_failures(), engine.unobserved():
            roots, inputs = engine.roots_and_inputs(args, kwargs)
            tensors = inputs or _leaves_of_all(roots)
            if tensors and all(map(_is_readable, plain := list(map(engine.unwrapped, tensors)))):
                now = self._compare(plain, accumulates=inputs is None)
        result = run(*args, **kwargs)
        with ignoring_failures(), engine.unobserved():
            if now and tensors:
                gradients = [each.grad for each in tensors] if inputs is None else result
                now.gradients = list(map(_sample_of_gradient, _followed(gradients), _followed(now.shapes)))
        return result

    def _compare(self, tensors: list[Tensor], *, accumulates: bool) -> _Pass:
        earlier = self._latest
        is_in_place = list(map(id, tensors)) == self.ids
        shapes = [tensor.shape for tensor in tensors]
        self._latest = now = _Pass(list(map(id, tensors)), shapes, list(map(_sample, _followed(tensors))), [])
        if not (earlier and earlier.gradients and earlier.shapes == shapes):
            return now
        # A forward pass may change weights, as an embedding with `max_norm` does, but it clears no gradient.
        left = [_sample_of_gradient(each.grad, each.shape) for each in _followed(tensors) if accumulates]
        if not (left and all(map(_are_equal, left, earlier.gradients))):
            self._count(_direction(earlier, now), is_in_place=is_in_place)
        return now

    def _count(self, direction: int | None, *, is_in_place: bool) -> None:
        if direction is not None:
            self._updates = self._updates + direction if direction * self._updates >= 0 and direction else direction
            self._is_in_place = is_in_place

    def may_be_copies(self, optimizer: Optimizer) -> bool:
        """Return whether the tensors have the shapes of an optimizer's parameters, as in an inner loop."""
        shapes = {each.shape for each in updated_parameters([optimizer]) if not nn.parameter.is_lazy(each)}
        return self._latest is not None and not shapes.isdisjoint(self._latest.shapes)

    def name(self) -> str | None:
        """Return what is being trained, or None if it is rather an input, as in an adversarial attack."""
        assert self._latest
        shapes = self._latest.shapes
        if models := holders_of(self.ids, None):
            return ", ".join(map(class_name, models))
        modules = [module for module in instances_of(nn.Module) if parameter_ids(module)]
        if len(shapes) > 1:  # `torch.func` runs a module on other tensors than its own
            for module in sorted(modules, key=lambda module: -len(list(module.modules()))):
                if sorted(p.shape for p in parameters_in(module) if p.requires_grad) == sorted(shapes):
                    return class_name(module)
        is_descent = self._updates > 0 or self._is_in_place
        return "A model without modules" if is_descent and not modules and not _is_sampler() else None


def _leaves_of_all(roots: list[Tensor]) -> list[Tensor]:
    """Return them in an order that is the same from one pass to the next."""
    leaves = {id(leaf): leaf for root in roots for leaf in leaves_of(root)}
    return sorted(leaves.values(), key=lambda leaf: (leaf.shape, id(leaf)))


def _followed(each: Sequence[Any]) -> Sequence[Any]:
    return each[:: len(each) // (_TENSORS_FOLLOWED + 1) + 1]


def _is_readable(tensor: Tensor) -> bool:
    """FSDP frees the memory of its gathered parameters between the passes."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.is_floating_point() and not tensor.is_meta and tensor.untyped_storage().nbytes() > 0


def _sample(tensor: Tensor) -> Tensor:
    count = tensor.numel()
    places = torch.arange(min(count, _VALUES_FOLLOWED), device=tensor.device) * max(count // _VALUES_FOLLOWED - 1, 1)
    return tensor.detach().take(places).cpu().double()


def _sample_of_gradient(gradient: Tensor | None, shape: torch.Size) -> Tensor | None:
    plain = None if gradient is None else engine.unwrapped(gradient)
    return _sample(plain) if plain is not None and _is_readable(plain) and plain.shape == shape else None


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second or (first is not None and second is not None and torch.equal(first, second))


def _direction(earlier: _Pass, now: _Pass) -> int | None:
    """Return 1 if the values went down their gradient, -1 if up, 0 if neither, and None if most tensors stayed."""
    triples = zip(earlier.values, now.values, earlier.gradients, strict=True)
    signs = [(old - new).sign() * slope.sign() for old, new, slope in triples if slope is not None and slope.any()]
    moved = [each[each != 0] for each in signs if each.any()]
    if 2 * len(moved) <= len(signs):
        return None
    agreement = torch.cat(moved).mean().item()
    return (agreement > _AGREEMENT) - (agreement < -_AGREEMENT)


def _is_sampler() -> bool:
    """Hamiltonian Monte Carlo follows gradients too, and trains nothing."""
    frame: Any = sys._getframe()
    while frame and "mcmc" not in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return frame is not None
