"""Translates the events of one call of `Learner.fit` for the controller.

The guard is no callback, and sets no attribute, since `Learner.export` pickles those. Steps are replayed from their
recordings, which have what the callbacks did to the loss without calling them again.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from fastai.callback.fp16 import MixedPrecision, NonNativeMixedPrecision
from fastai.callback.training import GradientAccumulation
from fastai.optimizer import Lookahead, OptimWrapper
from fastai.torch_core import find_bs
from torch import Tensor
from torch.optim import Optimizer

from surefoot._distributed.ranks import has_several_ranks
from surefoot._recording import recorder
from surefoot._state.class_names import named
from surefoot._state.optimizer import parameters_of
from surefoot._step import MicroBatch
from surefoot._tensors.scan import is_finite
from surefoot.integrations._attachment import Attachment
from surefoot.integrations._faces import BatchwiseRun
from surefoot.integrations._fastai.optimizer import FastaiOptimizer, SlowWeights
from surefoot.integrations._fastai.recorder import batch_left_out
from surefoot.integrations._fastai.rows import LearnerRows


def refuse_unsupported(learner: Any) -> None:
    if has_several_ranks():
        raise ValueError("surefoot guards fastai in one process only.")
    if _callbacks(learner, NonNativeMixedPrecision):
        raise ValueError("it uses to_non_native_fp16. Use to_fp16 or to_bf16.")


def torch_optimizer(learner: Any) -> Optimizer | None:
    inner = learner.opt.opt if isinstance(learner.opt, OptimWrapper) else None
    return inner if isinstance(inner, Optimizer) else None


class GuardedLearner(BatchwiseRun):
    def __init__(self, learner: Any, attachment: Attachment) -> None:
        self._learner, self._model, self._of_torch = learner, learner.model, torch_optimizer(learner)
        self._face = None if self._of_torch else named(FastaiOptimizer, _name_of(learner))(learner.opt)
        optimizer = self._face or self._of_torch
        assert optimizer
        self._optimizer = optimizer
        super().__init__(
            attachment,
            self._model,
            self._model,
            [self._optimizer],
            step=0,
            totals=[],
            extra_state=[SlowWeights(learner)] * isinstance(learner.opt, Lookahead),
            scaler=vars(learner).get("scaler"),
        )
        self._rows = LearnerRows(self._controller.actions.diagnoser.rows)
        self._micro_batch: MicroBatch | None = None
        self._without_gradient: list[Tensor] = []

    def is_outdated(self) -> bool:
        return self._learner.model is not self._model or torch_optimizer(self._learner) is not self._of_torch

    def before_batch(self, callbacks: Callable[[], None]) -> None:
        learner = self._learner
        with recorder.paused():
            self._rows.note(learner.dl, learner.iter, (*learner.xb, *learner.yb))
        callbacks()
        if self._face:
            self._face.follow(learner.opt)
        if not self._controller.in_step:
            with recorder.paused():
                self._without_gradient = [each for each in parameters_of(self._optimizer) if each.grad is None]
        self._begin_batch((*learner.xb, *learner.yb), None)
        self._micro_batch = self._controller.step.micro_batches[-1]

    def step(self, update: Callable[[], None]) -> None:
        if self._controller.components.scaler:  # it has unscaled the gradients for a callback, not for the optimizer
            self._forbid_redo()
        if self._face is None:
            return update()
        self._face.follow(self._learner.opt)
        self._face.run(update)
        # fastai only zeroes its gradients, and would go on updating a parameter that only the skipped step had reached.
        for parameter in self._without_gradient if self._controller.skipped else ():
            parameter.grad = None
        return None

    def after_cancel_step(self, callbacks: Callable[[], None]) -> None:
        """Report an update that the scaler has dropped."""
        scaled = _callbacks(self._learner, MixedPrecision) if self._controller.components.scaler else []
        if any(vars(each).get("skipped") for each in scaled):
            self._forbid_redo()
            for _ in self._controller.update(self._optimizer, overflow=True):
                pass
        callbacks()

    def after_batch(self, callbacks: Callable[[], None]) -> None:
        learner, micro_batch, self._micro_batch = self._learner, self._micro_batch, None
        with recorder.paused():
            self.end_batch()
            if micro_batch is None or not self._is_spoiled(micro_batch) or self._controller.state.log.is_lost:
                return callbacks()  # in a lost run, `TerminateOnNaNCallback` sees the NaN
            is_dropped = micro_batch.drop is not None and not self._controller.skipped
            is_harmless = not is_dropped and is_finite(learner.loss)
            kept = self._kept_loss(micro_batch) if is_dropped else None
            with nullcontext() if is_harmless else batch_left_out(learner, kept):
                return callbacks()

    def before_validate(self, callbacks: Callable[[], None]) -> None:
        """Gradients go on accumulating from one epoch into the next."""
        self._controller.batches.model_needed()
        callbacks()

    def after_fit(self, callbacks: Callable[[], None]) -> None:
        if not self._learner.lock.locked():  # or else it is that of a validation inside the fit
            self.end_epoch()
        callbacks()

    def _kept_loss(self, micro_batch: MicroBatch) -> float | None:
        """fastai has copied its loss before any sample was dropped, and before dividing it for accumulation."""
        if micro_batch.loss is None:
            return None
        loss = float(micro_batch.loss)
        for each in _callbacks(self._learner, GradientAccumulation):
            loss *= each.n_acc / find_bs(self._learner.yb)
        return loss


def _callbacks(learner: Any, kind: type) -> list[Any]:
    return [each for each in learner.cbs if isinstance(each, kind)]


def _name_of(learner: Any) -> str:
    """Each of fastai's optimizers is an `Optimizer`, made by a function with the name that users know."""
    make = getattr(learner.opt_func, "func", learner.opt_func)
    name = getattr(make, "__name__", "")
    return name if name.isidentifier() else type(learner.opt).__name__
