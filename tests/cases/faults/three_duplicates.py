"""Three equal samples are at distance zero from one another."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": [1, 4, 9]}


def loss_fn(model, batch):
    points = model(batch)
    squared = (points[:, None] - points[None]).square().sum(-1)
    distances = (squared + torch.eye(len(points))).sqrt()  # culprit
    return F.relu(5 - distances).mean()


def build():
    torch.manual_seed(0)
    model = nn.Embedding(20, 4)
    batch = torch.arange(12)
    batch[[4, 9]] = 1
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
