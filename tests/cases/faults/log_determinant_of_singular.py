"""One covariance is singular."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["linalg_slogdet"], "samples": [3]}


def loss_fn(model, batch):
    points = model(batch)
    return -torch.logdet(points.mT @ points).mean()  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 3, bias=False)
    batch = torch.randn(6, 10, 3)
    batch[3] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
