"""A batch object refers to itself."""

import torch
from torch import nn

EXPECTED = None


class Batch:
    def __init__(self, x):
        self.x, self.root = x, self


def loss_fn(model, batch):
    return model(batch.root.x).square().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    batch = Batch(torch.randn(3, 4))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
