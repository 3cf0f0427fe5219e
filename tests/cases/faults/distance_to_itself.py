"""The diagonal of a distance matrix is zero for every sample."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": None}


def loss_fn(model, batch):
    points = model(batch)
    distances = (points[:, None] - points[None]).square().sum(-1).sqrt()  # culprit
    return F.relu(5 - distances).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = torch.randn(8, 6)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
