"""Pure functions from the number of updates made so far to a value, and an adapter for optimizers."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from surefoot.schedules._by_name import ByName
from surefoot.schedules._curves import Cosine, Factor, Fixed, Linear, MultiFactor, PolynomialDecay
from surefoot.schedules._cyclical import Cyclical
from surefoot.schedules._warm_up import WarmUp

__all__ = [
    "ByName",
    "Cosine",
    "Cyclical",
    "Factor",
    "Fixed",
    "Linear",
    "MultiFactor",
    "PolynomialDecay",
    "Scheduler",
    "WarmUp",
]

if _TYPE_CHECKING:
    from surefoot.schedules._scheduler import Scheduler
else:
    # The adapter loads on first use, because it alone needs torch.
    def __getattr__(name: str) -> object:
        if name != "Scheduler":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from surefoot.schedules._scheduler import Scheduler

        return Scheduler

    def __dir__() -> list[str]:
        return __all__
