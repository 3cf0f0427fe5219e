"""A base class that Lightning's Trainer accepts under both of its names."""

from typing import TYPE_CHECKING

import lightning.pytorch

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
else:
    import pytorch_lightning  # a requirement of `lightning`, with a copy of each of its classes

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """Each Trainer refuses a callback that does not descend from its own."""
