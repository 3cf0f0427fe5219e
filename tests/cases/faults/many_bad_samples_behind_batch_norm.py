"""A third of the targets are negative, and nothing follows their axis."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [0, 2, 3, 7, 11, 12, 20, 21]}


def loss_fn(model, batch):
    target = batch[1].repeat(2).log()[: len(batch[1])]  # culprit
    return F.mse_loss(model(batch[0]).squeeze(1), target)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1))
    batch = (torch.randn(24, 6), torch.rand(24))
    batch[1][[0, 2, 3, 7, 11, 12, 20, 21]] = -1
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
