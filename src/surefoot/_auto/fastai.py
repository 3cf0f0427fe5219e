"""Guards a fastai `Learner` for one call of `fit`, which all its other ways to train come to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastai.callback.schedule import LRFinder

from surefoot._auto.session import Session
from surefoot._auto.trainers import attachment_for, keep_in_session
from surefoot._compat.fastai import through_function_modes
from surefoot._guard.global_hooks import listener_of
from surefoot._patching import PatchGroup, around
from surefoot.integrations._fastai.fit import GuardedLearner, refuse_unsupported, torch_optimizer
from surefoot.integrations._fastai.rate_search import RateSearch
from surefoot.integrations._fastai.rows import note_skipped_item, own_batches_ignored

_TRAINING_EVENTS = ("before_batch", "after_cancel_step", "after_batch")
_OTHER_EVENTS = ("before_validate", "after_fit")


@contextmanager
def fitting(session: Session, learner: Any) -> Iterator[None]:
    fit = _Fit(session, learner)
    unsubscribe = _PATCHES.subscribe(fit)
    try:
        with own_batches_ignored():
            yield
    except BaseException as error:
        if isinstance(fit.run, GuardedLearner):
            fit.run.fail(error)
        raise
    finally:
        unsubscribe()
        fit.close()


class _Fit:
    """The guard is built at the first batch, by when the callbacks have moved the model and made the scaler."""

    def __init__(self, session: Session, learner: Any) -> None:
        self._session, self.learner = session, learner
        self.run: GuardedLearner | RateSearch | None = None
        self._has_begun = False

    def event(self, name: str, callbacks: Callable[[], None]) -> None:
        is_training = self.learner.training and name in _TRAINING_EVENTS
        if is_training and name == "before_batch" and (not self._has_begun or self._is_outdated()):
            self._start()
        if (is_training or name in _OTHER_EVENTS) and (handle := getattr(self.run, name, None)):
            return handle(callbacks)
        return callbacks()

    def _is_outdated(self) -> bool:
        return isinstance(self.run, GuardedLearner) and self.run.is_outdated()

    def _start(self) -> None:
        self.close()
        self._has_begun, learner = True, self.learner
        if listener_of(torch_optimizer(learner)):  # the program has its own guard
            return
        if any(isinstance(each, LRFinder) for each in learner.cbs):
            self.run = RateSearch(learner)
            return
        with self._session.summary.noting_refusal(type(learner.model).__name__):
            refuse_unsupported(learner)
            is_gan = type(learner.model).__name__ == "GANModule"
            self.run = GuardedLearner(learner, attachment_for(self._session, loss_may_rise=is_gan))
            keep_in_session(self._session, self.run)

    def close(self) -> None:
        run, self.run = self.run, None
        if run:
            run.close()


def _fit_of(learner: Any) -> _Fit | None:
    return next((fit for fit in reversed(_PATCHES.listeners()) if fit.learner is learner), None)


def _event(call: Callable[..., None], learner: Any, event_name: Any) -> None:
    if isinstance(event_name, str) and (fit := _fit_of(learner)):
        return fit.event(event_name, partial(call, learner, event_name))
    return call(learner, event_name)


def _step(step: Callable[..., None], learner: Any) -> None:
    fit = _fit_of(learner)
    return fit.run.step(partial(step, learner)) if fit and fit.run else step(learner)


_PATCHES: PatchGroup[_Fit] = PatchGroup(
    "fastai",
    event=around(_event),
    step=around(_step),
    cast=around(through_function_modes),
    item_skipped=around(note_skipped_item),
)
