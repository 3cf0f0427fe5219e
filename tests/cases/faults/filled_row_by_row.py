"""Targets are written one row at a time into a tensor of NaN placeholders, and one row is itself NaN."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [2]}


def loss_fn(model, batch):
    x, counts = batch
    targets = torch.full((len(x), 6), float("nan"))
    for i, row in enumerate(counts):
        shares = row / row.sum()  # culprit
        targets[i, :4] = shares
    return F.mse_loss(model(x), targets[:, :4])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = (torch.randn(8, 6), torch.rand(8, 4))
    batch[1][2] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
