"""binary_cross_entropy raises on a NaN probability that began as a missing feature."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "0", "samples": [3]}


def loss_fn(model, batch):
    return F.binary_cross_entropy(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())
    batch = (torch.randn(8, 6), torch.rand(8, 1))
    batch[0][3, 3] = float("nan")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
