"""Metric learning: two identical samples are at distance zero. Neither is bad alone."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": [2, 5]}


def loss_fn(model, batch):
    points = model(batch)
    first, second = torch.triu_indices(len(points), len(points), offset=1)
    squared = (points[first] - points[second]).square().sum(-1)
    distances = squared.sqrt()  # culprit
    return F.relu(5.0 - distances).mean()


def build():
    torch.manual_seed(0)
    model = nn.Embedding(20, 4)
    batch = torch.arange(8)
    batch[5] = batch[2]
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
