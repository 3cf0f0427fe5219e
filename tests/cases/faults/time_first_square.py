"""There are as many time steps as samples, and time comes first."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "0", "samples": [2]}


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0])[0][-1], batch[1])


def build():
    torch.manual_seed(0)
    model = nn.GRU(3, 4)
    batch = (torch.randn(8, 8, 3), torch.randint(4, (8,)))
    batch[0][5, 2, 0] = float("nan")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
