"""A run's place in its data and its random streams, from which it can go on exactly."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from surefoot._state.rng import RNGState


class Bookmark:
    """Counts steps and batches. An epoch resumes by drawing its finished batches again, as before."""

    def __init__(self) -> None:
        #: Optimizer steps begun over all epochs, and batches finished in the current one.
        self.steps = self.batches = 0
        self._generators: list[torch.Generator] = []
        self._at_epoch_start: dict[str, Any] | None = None
        #: The random state of a loaded checkpoint, which waits until the data is known.
        self._loaded: dict[str, Any] | None = None

    def open(self, data: Iterable[Any]) -> None:
        """Begin a run: from a loaded checkpoint's place, or else from the start of an epoch."""
        owners = (data, getattr(data, "sampler", None))
        found = (getattr(owner, "generator", None) for owner in owners)
        self._generators = [generator for generator in found if isinstance(generator, torch.Generator)]
        if self._loaded is None:
            self.batches = 0
        elif not self.batches:
            self._restore(self._loaded)
            self._loaded = None

    def remaining(self, data: Iterable[Any]) -> Iterator[Any]:
        """Return the batches of this epoch that are not finished."""
        if self._loaded is None or self._at_epoch_start is None:
            self._at_epoch_start = self._capture()
            return iter(data)
        self._restore(self._at_epoch_start)
        batches = iter(data)
        deque(islice(batches, self.batches), maxlen=0)
        self._restore(self._loaded)
        self._loaded = None
        return batches

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "batches": self.batches,
            "random": self._loaded or self._capture(),
            "random_at_epoch_start": self._at_epoch_start if self.batches else None,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Take back the counts. The generators are set when the run begins."""
        self.steps, self.batches = saved["steps"], saved["batches"]
        self._loaded, self._at_epoch_start = saved["random"], saved["random_at_epoch_start"]

    def _capture(self) -> dict[str, Any]:
        return {
            "global": RNGState.capture().to_tensors(),
            "loader": [g.get_state() for g in self._generators],
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        # torch.load's map_location may have moved them, and generators take their state from the CPU.
        RNGState.from_tensors({name: tensor.cpu() for name, tensor in saved["global"].items()}).restore()
        for generator, state in zip(self._generators, saved["loader"], strict=False):
            generator.set_state(state.cpu())
