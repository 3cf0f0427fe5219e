"""The contract's training run under `auto`, for a framework that has optimizers of its own."""

import math
from contextlib import nullcontext

import surefoot
from tests.guard.rigs import plain, seed_everything, state_of
from tests.integrations.entry_points import Run


class UnderAuto(Run):
    def __post_init__(self):
        seed_everything()
        self.model, self.scaler, self._updates = self.make_model(), None, 0
        # With a limit of its own, a run is stopped as under a `Guard`.
        defaults = {
            "on_fault": "skip",
            "directory": None,
            "drop_samples": False,
            "max_consecutive_skips": 10,
            "replays": 1,
        }
        self.options = None if self.guard is None else defaults | self.guard

    @property
    def guarded(self):
        return self.session.summary.runs()[0]

    def train(self, batches):
        self.session = nullcontext() if self.options is None else surefoot.auto(**self.options)
        with self.session:
            self.fit(batches)
        return self

    def state(self):
        return state_of(self.model) | plain({"optimizer": self.optimizer})

    def updated(self):
        """The optimizer calls it inside its update, to do what `failing_at` does to one of torch's."""
        if self._updates == getattr(self.make_optimizer, "update", None):
            list(self.model.parameters())[1].data[0] = math.nan
        self._updates += 1
