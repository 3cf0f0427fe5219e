"""The batch is an ordinary object with tensors as attributes."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "target", "samples": [5]}


class Batch:
    def __init__(self, source, target):
        self.source, self.target = source, target


def loss_fn(model, batch):
    return F.mse_loss(model(batch.source), batch.target)


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    batch = Batch(torch.randn(8, 4), torch.randn(8, 2))
    batch.target[5, 0] = float("inf")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
