"""Phrases that the causes share."""

import math
from collections.abc import Sequence

from surefoot._records.diagnosis import module_name


def listed(names: Sequence[str]) -> str:
    """Return "a", "a and b", or "a, b and 5 more"."""
    shown = [module_name(name) or "the model" for name in names]
    if len(shown) > 3:
        shown = [*shown[:2], f"{len(shown) - 2} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def loss_phrase(loss: float) -> str:
    return f"a loss of {loss:.4g}" if math.isfinite(loss) else "a value that is invalid or not finite"


def sentences(*parts: str | None) -> str:
    return " ".join(filter(None, parts))
