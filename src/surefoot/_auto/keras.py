"""Guards a Keras model's `fit` and `train_on_batch`. It imports torch only if Keras has."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from surefoot._auto.session import Session
from surefoot._patching import wrap

if TYPE_CHECKING:
    from surefoot.integrations._keras.training import GuardedModel

# A model keeps its guard in this attribute, so that they are freed together. Saving and pickling pass over it.
_GUARD = "_surefoot"


@contextmanager
def _guarding(session: Session, model: Any, *, is_fit: bool) -> Iterator[None]:
    """The guard is built at the first batch, by when Keras has built the model and its optimizer."""
    backend = sys.modules["keras"].config.backend()
    if backend != "torch":
        reason = f"Keras is on its {backend} backend. Set KERAS_BACKEND=torch before it is imported."
        session.summary.refuse(type(model).__name__, reason)
        yield
        return
    with ExitStack() as stack:
        call = _Call(session, model, is_fit=is_fit)

        def made(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            earlier, result = model.train_function, make(*args, **kwargs)
            if model.train_function is not earlier:
                stack.callback(wrap(model, "train_function", call.train))
            return result

        if getattr(model, "train_function", None):
            stack.callback(wrap(model, "train_function", call.train))
        stack.callback(wrap(model, "make_train_function", made))
        yield


fitting, training_on_batch = partial(_guarding, is_fit=True), partial(_guarding, is_fit=False)


class _Call:
    """One call of `fit` or `train_on_batch`."""

    def __init__(self, session: Session, model: Any, *, is_fit: bool) -> None:
        self._session, self._model, self._is_fit = session, model, is_fit
        self._run: GuardedModel | None = None
        self._has_begun = False

    def train(self, train_function: Callable[[Any], Any], batches: Any) -> Any:
        if not self._has_begun or (self._run and self._run.is_outdated(self._model)):
            self._has_begun, self._run = True, None
            with self._session.summary.noting_refusal(type(self._model).__name__):
                self._run = self._find_run()
        if self._run is None:
            return train_function(batches)
        logs = {}
        for batch in batches:  # several, with `steps_per_execution`
            logs = self._run.train(partial(train_function, [batch]), batch, is_fit=self._is_fit)
        return logs

    def _find_run(self) -> "GuardedModel | None":
        from surefoot._auto.trainers import attachment_for, keep_in_session
        from surefoot.integrations._keras.training import GuardedModel, optimizers_of, refuse_unsupported

        model = self._model
        run, options = vars(model).pop(_GUARD, (None, None))
        if run and (run.is_outdated(model) or options != self._session.options):
            run.close()
            run = None
        refuse_unsupported(model)
        if run is None:
            if not ((optimizers := optimizers_of(model)) and model.trainable_weights):
                return None
            # A loop around `train_on_batch` is often a GAN's, or reinforcement learning.
            loss_may_rise = len(optimizers) > 1 or not self._is_fit
            run = GuardedModel(model, optimizers, attachment_for(self._session, loss_may_rise=loss_may_rise))
            keep_in_session(self._session, run)
        elif self._is_fit:
            run.start_fit()
        vars(model)[_GUARD] = run, dict(self._session.options)
        return run
