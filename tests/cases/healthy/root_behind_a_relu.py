"""The infinite slope of a root at zero is stopped by the ReLU before it."""

import torch
from torch import nn

EXPECTED = None


def loss_fn(model, batch):
    h = model(batch)
    length = h.square().sum(1).sqrt()
    positive = h.relu().sqrt()
    return length.mean() + positive.mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4, bias=False)
    batch = torch.randn(8, 6)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
