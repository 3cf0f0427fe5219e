"""A group with one member has no standard deviation."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["std"], "samples": [20]}


def loss_fn(model, batch):
    h = model(batch[0])
    return sum(h[batch[1] == g].std(0).mean() for g in batch[1].unique())  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    batch = (torch.rand(32, 3), torch.arange(32) % 5)
    batch[1][20] = 7
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
