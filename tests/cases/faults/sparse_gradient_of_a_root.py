"""A root at zero spoils a sparse gradient."""

import torch
from torch import nn

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": [3]}


def loss_fn(model, batch):
    return model(batch).square().sum(1).sqrt().mean()  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Embedding(10, 4, sparse=True)
    model.weight.data[3] = 0
    batch = torch.arange(8)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
