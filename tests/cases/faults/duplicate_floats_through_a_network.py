"""Two equal images through a network with batch norm."""

import torch
from torch import nn

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": [7, 40]}


def loss_fn(model, batch):
    z = model(batch[0])
    d = (z[:, None] - z[None]).square().sum(-1)
    off = ~torch.eye(len(z), dtype=torch.bool)
    d = d[off].sqrt()  # culprit
    same = (batch[1][:, None] == batch[1])[off]
    return torch.where(same, d, (1 - d).relu()).mean()


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    batch = (torch.randn(64, 4), torch.arange(64) % 3)
    batch[0][40] = batch[0][7]
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
