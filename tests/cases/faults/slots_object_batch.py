"""The batch is an object with slots."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "x", "samples": [2]}


class Batch:
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y


def loss_fn(model, batch):
    return F.cross_entropy(model(batch.x), batch.y)


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    batch = Batch(torch.rand(8, 3), torch.randint(2, (8,)))
    batch.x[2, 0] = torch.nan
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
