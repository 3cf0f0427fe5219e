"""Small runs, really trained, as the (step, loss, gradient norm) rows that a detector sees."""

import math
from functools import cache, partial

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler


@cache
def _digits():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x, dtype=torch.float32) / 16, torch.tensor(y)


def _mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def digits(batch_size, random_labels=0.0):
    x, y = _digits()
    y = torch.where(torch.rand(len(y)) < random_labels, torch.randint(10, y.shape), y)
    model = _mlp(64, 10)

    def loss(corrupt):
        rows = torch.randint(len(y), (batch_size,))
        return F.cross_entropy(model(x[rows]), torch.randint(10, rows.shape) if corrupt else y[rows])

    return model, loss


def regression(batch_size, noise=0.1, likelihood=False):
    truth = torch.randn(8) / 3
    model = _mlp(8, 2)

    def loss(corrupt):
        x = torch.randn(batch_size, 8)
        y = 3 * torch.randn(batch_size) if corrupt else x @ truth + noise * torch.randn(batch_size)
        mean, log_variance = model(x).unbind(1)
        return F.gaussian_nll_loss(mean, y, log_variance.exp()) if likelihood else F.mse_loss(mean, y)

    return model, loss


def transformer(batch_size):
    """Learn to predict a walk of 12 tokens in which each moves on by 1 or 2."""
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    model = nn.ModuleList([nn.Embedding(32, 32), layer, nn.Linear(32, 32)])
    mask = nn.Transformer.generate_square_subsequent_mask(11)

    def loss(corrupt):
        moves = torch.randint(1, 33 if corrupt else 3, (batch_size, 12))
        tokens = (torch.randint(32, (batch_size, 1)) + moves.cumsum(1)) % 32
        logits = model[2](layer(model[0](tokens[:, :-1]), mask))
        return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])

    return model, loss


def train(task, optimizer, schedule=None, *, steps, seed, trouble=None, at=math.inf):
    """Return the rows of a run, which end early if its loss stops being finite."""
    torch.manual_seed(seed)
    model, loss_fn = task()
    optimizer = optimizer(model.parameters())
    scheduler = schedule and schedule(optimizer)
    rows = []
    for step in range(steps):
        if step == at and trouble == "garbage":
            for parameter in model.parameters():
                nn.init.normal_(parameter)
        if step == at and trouble == "rate":
            optimizer.param_groups[0]["lr"] *= 300
        optimizer.zero_grad()
        loss = loss_fn(corrupt=step >= at and trouble == "data")
        loss.backward()
        norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        rows.append((step, loss.item(), norm.item()))
        if not loss.isfinite():
            break
        optimizer.step()
        if scheduler:
            scheduler.step()
    return rows


adam, fast_adam = partial(Adam, lr=3e-3), partial(Adam, lr=1e-2)
sgd, slow_sgd = partial(SGD, lr=0.05, momentum=0.9), partial(SGD, lr=0.02)
restarts = partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=200)
cycles = partial(lr_scheduler.CyclicLR, base_lr=1e-3, max_lr=0.15, step_size_up=100)

STEADY = {
    "batches of 8": (partial(digits, 8), adam),
    "batches of 8 with momentum": (partial(digits, 8), sgd),
    "batches of 32": (partial(digits, 32), adam),
    "a loss near zero": (partial(digits, 64), fast_adam),
    "regression": (partial(regression, 16), slow_sgd),
    "a transformer": (partial(transformer, 8), adam),
}
HEALTHY = STEADY | {
    "hard batches": (partial(digits, 8), fast_adam),
    "an exact fit": (partial(regression, 32, noise=0.0), fast_adam),
    "a negative loss": (partial(regression, 32, likelihood=True), adam),
    "a negative loss in batches of 8": (partial(regression, 8, likelihood=True), adam),
    "warm restarts": (partial(digits, 16), fast_adam, restarts),
    "warm restarts in regression": (partial(regression, 32), fast_adam, restarts),
    "warm restarts in a transformer": (partial(transformer, 16), fast_adam, restarts),
    "cyclical rates": (partial(digits, 16), sgd, cycles),
    "cyclical rates in regression": (partial(regression, 64), sgd, cycles),
    "noisy labels": (partial(digits, 16, random_labels=0.2), adam),
    "random labels": (partial(digits, 16, random_labels=1.0), adam),
}
