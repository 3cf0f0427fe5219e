"""A small model whose step fails for each sample that is all zeros."""

import torch
from torch import nn
from torch.nn import functional as F

from surefoot._diagnosis import diagnose_recorded
from surefoot._replay import RecordedStep
from surefoot._state.rng import RNGState


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))


def batch_with_blanks(*blanks, size=8):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(size, 6, generator=generator)
    x[list(blanks)] = 0
    return x, torch.randint(3, (size,), generator=generator)


def standardised_loss(model, batch):
    x, y = batch
    scaled = x / x.std(dim=1, keepdim=True)
    return F.cross_entropy(model(scaled), y)


class Counted:
    """A loss function that counts its calls."""

    def __init__(self, loss_fn):
        self.loss_fn, self.calls = loss_fn, 0

    def __call__(self, model, batch):
        self.calls += 1
        return self.loss_fn(model, batch)


def once(model, batch, loss_fn, optimizers=(), other_modules=()):
    """Diagnose from a single pass, as the guard does with several ranks."""

    class Step(RecordedStep):
        modules = other_modules

    return diagnose_recorded(model, Step(batch, loss_fn, RNGState.capture()), optimizers, lambda _: False)
