"""Finds out whether an optimizer copes with gradients that are not finite, as some do by dropping or clamping them."""

from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from surefoot._diagnosis import update_stays_finite
from surefoot._state.components import TrainingComponents

_known: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()


def repairs_gradients(components: TrainingComponents, optimizer: Optimizer) -> bool:
    """Try the update on copies, once for each optimizer. If the answer is yes, the real updates are still checked."""
    # torch's own never do, and with several ranks an update may communicate.
    if type(optimizer).__module__.startswith("torch.optim.") or components.ranks.size > 1:
        return False
    if optimizer not in _known:
        _known[optimizer] = update_stays_finite(optimizer)
    return _known[optimizer]
