"""Shows the optimizers of a model's single parameters to the guard as one optimizer."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer

from surefoot._state.class_names import named


class OptimizerSet(Optimizer):
    """Has its members' groups and state, as of the last `refresh`. They keep the guard alive, so it holds them weakly.

    The loop steps the members, and not this.
    """

    def __init__(self, members: Iterable[Optimizer], expected: Sequence[Tensor]) -> None:
        self._members = list(map(ref, members))
        #: Parameters whose optimizers are likely to be built later in the first step.
        self.expected = list(expected)
        #: The member whose update is being checked.
        self.stepping: Optimizer | None = None
        self.defaults, self.state, self.param_groups = {}, {}, []  # type: ignore[assignment]
        self.refresh()

    @staticmethod
    def of(members: Sequence[Optimizer], expected: Sequence[Tensor] = ()) -> "OptimizerSet":
        """Return a set whose class has the members' name, which is the one that messages give."""
        name = " and ".join(sorted({type(member).__name__ for member in members}))
        return named(OptimizerSet, name)(members, expected)

    @property
    def members(self) -> list[Optimizer]:
        return [member for reference in self._members if (member := reference()) is not None]

    def add(self, member: Optimizer) -> None:
        self._members.append(ref(member))

    def refresh(self) -> None:
        members = self.members
        self._members = list(map(ref, members))
        groups = [group for member in members for group in member.param_groups]
        if self.expected:
            held = {id(parameter) for group in groups for parameter in group["params"]}
            self.expected = [parameter for parameter in self.expected if id(parameter) not in held]
            groups += [groups[0] | {"params": [parameter]} for parameter in self.expected]
        self.param_groups = groups
        self.state.clear()
        for member in members:
            self.state.update(member.state)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for member in [self.stepping] if self.stepping else self.members:
            member.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.members:
            member.zero_grad(set_to_none)
