"""The contract's training run under `auto`, with the optimizers of fastai and of Keras."""

import math
from contextlib import nullcontext
from functools import partial
from typing import ClassVar

import keras
import torch
from fastai.callback.core import Callback, CancelBatchException, CancelValidException
from fastai.callback.training import GradientClip
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.optimizer import Adam
from torch import nn

import surefoot
from tests.guard.rigs import plain, seed_everything, state_of
from tests.integrations.entry_points import Run
from tests.integrations.isolated.fastai_cases import OnTheCPU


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


class Calling(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch)["loss"]


class Accumulation(Callback):
    """fastai's own counts samples, of which a run without its bad rows has fewer."""

    order = 6

    def __init__(self, batches):
        self.batches = batches

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad / self.batches

    def before_step(self):
        if (self.iter + 1) % self.batches:
            raise CancelBatchException


class FastaiRun(UnderAuto):
    settings: ClassVar = ("accumulated", "fp16")
    redoes_overflow = False

    @property
    def optimizer(self):
        return self.learner.opt.state_dict()["state"]

    def fit(self, batches):
        def make_optimizer(parameters, lr):
            optimizer, last = Adam(parameters, lr, eps=1e-8), list(self.model.parameters())[-1]
            optimizer.cbs.append(lambda parameter, **_: self.updated() if parameter is last else None)
            return optimizer

        def no_validation(_):
            raise CancelValidException  # its loader would draw a seed

        def keep_scaler(callback):
            self.scaler = vars(callback.learn).get("scaler")

        callbacks = [Accumulation(self.accumulate), *[GradientClip(self.clip)] * bool(self.clip)]
        callbacks += [OnTheCPU(init_scale=self.scale, growth_interval=3)] * bool(self.precision)
        callbacks += [Callback(before_train=keep_scaler, after_step=lambda _: self.after_update(self))]
        loader = partial(DataLoader, bs=None, device="cpu")
        loaders = DataLoaders(loader([(batch, batch["y"]) for batch in batches]), loader([]), device="cpu")
        self.learner = Learner(loaders, Calling(self.model), lambda loss, _: loss, make_optimizer, cbs=callbacks)
        self.learner.recorder.valid_metrics = False
        self.learner.add_cb(Callback(before_validate=no_validation))
        with self.learner.no_bar(), self.learner.no_logging():
            self.learner.fit(1, 0.01)


class KerasRun(UnderAuto):
    #: Keras accumulates in its optimizer, so there a bad batch costs no other.
    settings: ClassVar = ("fp16",)

    @property
    def optimizer(self):
        return [variable.value for variable in self.wrapper.optimizer.variables]

    def fit(self, batches):
        run = self

        class Wrapper(keras.Model):
            def __init__(self):
                super().__init__()
                self.inner, self.built = keras.layers.TorchModuleWrapper(run.model), True

            def call(self, batch):
                return run.loss(self.inner.module, batch)

            def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
                return y_pred

        class AdamW(keras.optimizers.AdamW):
            def apply(self, grads, trainable_variables=None):
                super().apply(grads, trainable_variables)
                run.updated()

        optimizer = AdamW(0.01, epsilon=1e-8, global_clipnorm=self.clip)
        if self.precision:
            self.scaler = optimizer = keras.optimizers.LossScaleOptimizer(optimizer, self.scale, 3)
            vars(optimizer)["get_scale"] = lambda: optimizer.dynamic_scale.numpy()
        self.wrapper = Wrapper()
        self.wrapper.compile(optimizer)
        items = [(batch,) for batch in batches]
        after_update = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: self.after_update(self))
        loader = torch.utils.data.DataLoader(items, batch_size=None, generator=torch.Generator())
        self.wrapper.fit(loader, shuffle=False, verbose=0, callbacks=[after_update])


ENTRY_POINTS = {"fastai": FastaiRun, "keras": KerasRun}
