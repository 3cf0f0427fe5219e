"""Where a bad value was made, and the way it has come since."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import count
from typing import NamedTuple

from surefoot._diagnosis.facts import Facts
from surefoot._diagnosis.sites import Site

# A trail shows its first steps, where the value spread, and its last ones, where it did harm.
_FIRST_STEPS, _LAST_STEPS = 10, 3
#: How many elementwise operations age a trail as much as one that spreads its values.
SPREAD_AGE = 16
_clock = count()


class Kind(IntEnum):
    """How a bad value came to be."""

    #: It was in the model, or in a tensor kept from an earlier step.
    STATE = 0
    INPUT = 1
    COMPUTED = 2
    #: It came from another rank.
    REMOTE = 3
    #: It is an infinity written on purpose, as in a mask.
    DELIBERATE = 4


@dataclass(frozen=True, eq=False)
class Origin:
    """The making of bad values. `name` is a place in the batch, or the name of a tensor of the model."""

    kind: Kind
    site: Site | None = None
    name: str | None = None
    facts: Facts | None = None
    time: int = field(default_factory=lambda: next(_clock))

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for origins that are one and the same mistake, as in the turns of a loop."""
        return self.kind, self.site, self.name, self.facts and self.facts.op  # a derivative is several operations

    @property
    def is_own(self) -> bool:
        """Whether this rank answers for it. What lies in a buffer that is yet to be filled is nobody's."""
        if self.kind is Kind.COMPUTED:
            return not (self.facts and "empty" in self.facts.op)
        return self.kind < Kind.COMPUTED and self.name is not None


class Step(NamedTuple):
    """An operation that gave `bad` bad values among `total`."""

    site: Site
    bad: int
    total: int


@dataclass(frozen=True, eq=False)
class Trail:
    """The way from an origin to the bad values in one tensor."""

    origin: Origin
    steps: tuple[Step, ...] = ()
    #: Grows with each operation, and faster with those that spread a value.
    age: int = 0
    #: The samples from which the values are proven to come.
    samples: frozenset[int] | None = None
    #: For a deliberate infinity, the first operation that used it as a number and not as a mask.
    misuse: Origin | None = None
    #: For a -inf that came with the batch or the model, its origin if it proves to be no mask.
    otherwise: Origin | None = None

    @property
    def precedence(self) -> tuple[Kind, int]:
        """Where two trails meet in one value, the lesser takes the blame."""
        return self.origin.kind, self.origin.time

    def extend(self, step: Step | None, *, spreads: bool) -> "Trail":
        """Return the trail one operation longer. None stands for one that was not examined."""
        steps = self.steps
        if step:
            steps = (*steps[:_FIRST_STEPS], *steps[_FIRST_STEPS:][1 - _LAST_STEPS :], step)
        return replace(self, steps=steps, age=self.age + (SPREAD_AGE if spreads else 1))

    def join(self, other: "Trail") -> "Trail":
        """Return one trail for two from the same mistake."""
        if other is self:
            return self
        first = min(self, other, key=lambda trail: trail.precedence)
        samples = self.samples | other.samples if self.samples and other.samples else None
        return replace(first, samples=samples, age=max(self.age, other.age))
