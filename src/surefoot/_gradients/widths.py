"""Chooses the type to work in, and notices where the model is not the same model in that type."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Self

import torch

from surefoot._gradients.precision import type_name
from surefoot._gradients.replica import Problem, Replica, replicate
from surefoot._tensors.randomness import RandomState


class Baseline(NamedTuple):
    """The loss and the gradients of the model as it is."""

    loss: float
    gradients: dict[str, torch.Tensor]
    #: The narrowest type among the tensors that are checked.
    dtype: torch.dtype
    #: Whether the pass draws from torch's generators, which give other numbers in another type.
    random: bool

    @classmethod
    def measure(cls, replica: Replica) -> Self:
        replica.differentiate()
        before, after = replica.random_state, RandomState.capture()
        states = ((before.cpu, after.cpu), (before.accelerator, after.accelerator))
        dtypes = [replica.loss_dtype, *(target.dtype for target in replica.targets)]
        return cls(
            replica.value,
            {target.name: target.gradient for target in replica.targets},
            max(dtypes, key=lambda dtype: torch.finfo(dtype).eps),
            any(old is not None and new is not None and not old.equal(new) for old, new in states),
        )

    @property
    def slack(self) -> float:
        """The share by which a result may differ in a wider type, through rounding alone."""
        return 3 * math.sqrt(torch.finfo(self.dtype).eps)

    def departures(self, wide: Replica) -> list[str]:
        """Return the tensors whose own gradients are unlike the wide ones, as when a kernel has a fallback."""
        largest = {target.name: float(target.gradient.abs().max()) for target in wide.targets}
        rounding = self.slack * max(largest.values(), default=0.0) / 100
        return [
            target.name
            for target in wide.targets
            if not (target.gradient - self.gradients[target.name]).abs().max()
            <= max(self.slack * largest[target.name], self.slack * rounding)
        ]


@contextmanager
def widest_replica(problem: Problem, baseline: Baseline, notes: list[str]) -> Iterator[Replica]:
    """Yield a differentiated replica in the widest type that the model allows. Refusals go in `notes`."""
    halves = torch.finfo(baseline.dtype).bits < 32
    for width in (torch.float64, torch.float32) if halves else (torch.float64,):
        with ExitStack() as stack:
            try:
                replica = stack.enter_context(replicate(problem, width))
                replica.differentiate()
                _require_same_loss(replica, baseline)
            except Exception as error:  # the model ran as it is, so the type is what it objects to
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
                notes.append(f"The model does not run in {type_name(width)} ({reason}).")
            else:
                yield replica
                return
    with replicate(problem, None) as replica:
        replica.differentiate()
        yield replica


def _require_same_loss(replica: Replica, baseline: Baseline) -> None:
    """A kernel that takes raw pointers misreads a wider type without complaint."""
    slack = max(baseline.slack, 0.05)
    same = math.isclose(replica.value, baseline.loss, rel_tol=slack, abs_tol=slack)
    if not same and not (baseline.random and math.isfinite(replica.value)):
        raise ArithmeticError(f"the loss is {replica.value:.6g} there, and {baseline.loss:.6g} as it is")
