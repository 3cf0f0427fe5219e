"""`lr_find` diverges on purpose and then loads the weights that it began with, so it is no run to guard."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from surefoot._patching import own_calls
from surefoot._tensors.scan import all_tensors_finite, is_finite
from surefoot._tensors.trees import batch_tensors
from surefoot.integrations._fastai.recorder import batch_left_out


class RateSearch:
    """Only leaves out a batch that arrives with NaN or infinity and spoils its loss, since that would end the curve."""

    def __init__(self, learner: Any) -> None:
        self._learner, self._undo = learner, ExitStack()
        self._undo.enter_context(own_calls)  # or `auto` would guard a torch optimizer inside an `OptimWrapper`

    def close(self) -> None:
        self._undo.close()

    def step(self, update: Callable[[], None]) -> None:
        if not self._is_bad_batch():
            update()

    def after_batch(self, callbacks: Callable[[], None]) -> None:
        if not self._is_bad_batch():
            return callbacks()
        learner = self._learner
        learner.opt.zero_grad()  # with accumulation, it has had no update to do that
        best = learner.lr_finder.best_loss
        with batch_left_out(learner):
            callbacks()
        learner.lr_finder.best_loss = best
        return None

    def _is_bad_batch(self) -> bool:
        learner = self._learner
        loss = vars(learner).get("loss")  # a callback may have cancelled the batch
        return not (loss is None or is_finite(loss) or all_tensors_finite(batch_tensors([learner.xb, learner.yb])))
