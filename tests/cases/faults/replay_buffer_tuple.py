"""A batch is five fields of floats, each with a row per sample."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "2", "samples": [6]}


def loss_fn(model, batch):
    state, action, reward, following, done = batch
    target = reward + (1 - done) * model(torch.cat([following, action], 1)).detach()
    return F.mse_loss(model(torch.cat([state, action], 1)), target)


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 1)
    batch = tuple(torch.randn(8, width) for width in (4, 2, 1, 4, 1))
    batch[2][6] = torch.nan
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
