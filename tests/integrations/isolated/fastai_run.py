"""The contract's training run in fastai."""

from functools import partial
from typing import ClassVar

from fastai.callback.core import Callback, CancelBatchException, CancelValidException
from fastai.callback.training import GradientClip
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.optimizer import Adam
from torch import nn

from tests.integrations.isolated.fastai_cases import OnTheCPU
from tests.integrations.isolated.under_auto import UnderAuto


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


ENTRY_POINTS = {"fastai": FastaiRun}
