"""A hook on a parameter replaces NaN."""

import torch
from torch import nn

EXPECTED = None


def loss_fn(model, batch):
    return model(batch).square().sum(1).sqrt().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 2, bias=False)
    model.weight.register_hook(lambda g: g.nan_to_num(0))
    batch = torch.randn(8, 3)
    batch[2] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
