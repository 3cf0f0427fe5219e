"""A loader's list of five fields looks like a list of five samples."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["atanh"], "samples": [6]}


def loss_fn(model, batch):
    state, action, reward, following, done = batch
    raw = action.atanh()  # culprit
    target = reward + (1 - done) * model(torch.cat([following, raw], 1)).detach()
    return F.mse_loss(model(torch.cat([state, raw], 1)), target)


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 1)
    batch = [torch.rand(8, width) for width in (4, 2, 1, 4, 1)]
    batch[1][6] = 1
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
